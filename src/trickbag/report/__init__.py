"""Pages and tables for people to read: what every run's report has, and a study's page."""
