apiVersion: v2
name: feedfs
description: A CSI driver that mounts S3, Google Cloud Storage and Azure buckets for ML training
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.26.0-0"
