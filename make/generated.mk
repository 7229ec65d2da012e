.PHONY: incident-schema sql-doc version

version: $(ENV) ## Write ti_watchdog.__version__ to the guard, the chart and the image's tag
	$(PYTHON) -m scripts.version
	$(MAKE) --no-print-directory guard-values

incident-schema: $(ENV) ## Write the incidents' JSON Schema from the evidence's types
	$(PYTHON) -m scripts.incident_schema

sql-doc: $(ENV) ## Write docs/sql.md from what the watchdog sends to real servers (needs MariaDB)
	$(PYTHON) -m scripts.sql_doc
