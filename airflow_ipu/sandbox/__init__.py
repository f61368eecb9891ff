"""A real etcd and kube-apiserver on loopback, with stand-ins for the IPU Operator, its V-IPU proxy and the nodes."""
