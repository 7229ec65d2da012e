from ti_watchdog.cli import main

main()
