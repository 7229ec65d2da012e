.PHONY: bench-deadlocks bench-incidents record-statements

bench-deadlocks: $(ENV) ## Capture a deadlock storm on MySQL (needs percona-toolkit) and PostgreSQL
	$(PYTHON) -m benchmarks.deadlock_storm $(ARGS)

bench-incidents: $(ENV) ## Time the pages, the API and exports with 50,000 stored incidents
	$(PYTHON) -m benchmarks.many_incidents $(ARGS)

record-statements: $(ENV) ## Record what real Airflows write and lock with (docs/testing.md)
	$(PYTHON) -m tests.e2e.record_statements $(ARGS)
