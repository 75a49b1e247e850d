apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: eniconfigs.crd.k8s.amazonaws.com
spec:
  group: crd.k8s.amazonaws.com
  scope: Cluster
  names:
    kind: ENIConfig
    plural: eniconfigs
    singular: eniconfig
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          # If this CRD replaces an existing one, the existing ENIConfigs must keep all their
          # fields.
          x-kubernetes-preserve-unknown-fields: true
