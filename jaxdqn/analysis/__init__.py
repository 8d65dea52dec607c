"""Reports: from run directories and other people's scores to tables and figures."""
