"""Works out the steps that bring a run's lost work back. It reads nothing and sends nothing."""
