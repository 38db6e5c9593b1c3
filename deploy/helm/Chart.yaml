apiVersion: v2
name: winnow
description: A server for sparse retrieval attention, with one pod for each GPU
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
