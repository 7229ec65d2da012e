.PHONY: dashboard check-airflow-chart test-pod

dashboard: $(ENV) ## Write the Grafana dashboard from deploy/dashboard.py
	$(PYTHON) deploy/dashboard.py > deploy/helm/files/dashboard.json

check-airflow-chart: $(ENV) ## Render our values with copies of the official chart (CHARTS='PATH ...')
	$(if $(CHARTS),,$(error Give the chart's folder or archive: make $@ CHARTS=PATH))
	AIRFLOW_CHARTS='$(CHARTS)' $(PYTHON) -m pytest tests/deploy/test_official_chart.py $(ARGS)

test-pod: TESTS = tests/pod
test-pod: $(ENV) ## As root: build the image and run its pods (CHART=PATH for the official chart)
	tests/pod/prepare.sh
	AIRFLOW_CHART='$(CHART)' $(PYTHON) -m pytest $(TESTS) --verbose -rP --show-capture=stdout $(ARGS)
