apiVersion: v2
name: stream-rita
description: One stream-rita project with all its experiments, on a Kafka and a Redis that you already run.
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.30.0-0"
