"""HTTP: metrics, probes, pages and the API."""
