.PHONY: incident-schema sql-doc

incident-schema: $(ENV) ## Write the incidents' JSON Schema from the evidence's types
	$(PYTHON) -m scripts.incident_schema

sql-doc: $(ENV) ## Write docs/sql.md from what the watchdog sends to real servers (needs MariaDB)
	$(PYTHON) -m scripts.sql_doc
