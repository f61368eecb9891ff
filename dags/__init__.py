"""Example DAGs. All but `real_cluster.py` run on the sandbox."""
