.PHONY: dashboard

dashboard: $(ENV) ## Write the Grafana dashboard from deploy/dashboard.py
	$(PYTHON) deploy/dashboard.py > deploy/helm/files/dashboard.json
