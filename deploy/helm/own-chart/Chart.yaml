apiVersion: v2
name: gateway
description: An example of larder's templates in a chart of your own
version: 0.1.0
dependencies:
  - {name: larder, version: 0.1.0, repository: "file://../larder"}
