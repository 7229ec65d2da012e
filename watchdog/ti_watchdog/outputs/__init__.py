"""What leaves the daemon: metrics, the forensic log and exports."""
