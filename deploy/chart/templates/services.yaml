{{- range $name, $pool := .Values.pools }}
{{- if $pool }}
{{- $scope := dict "root" $ "name" $name }}
---
# Headless: its name gives every ready pod, and a gRPC client balances among them itself.
apiVersion: v1
kind: Service
metadata:
  {{- include "latechunk.metadata" $scope | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "latechunk.labels" $scope | nindent 4 }}
  ports: [{name: grpc, port: 8001, targetPort: grpc}]
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "latechunk.name" $scope }}-api
  labels:
    {{- include "latechunk.labels" $scope | nindent 4 }}
spec:
  selector:
    {{- include "latechunk.labels" $scope | nindent 4 }}
  ports: [{name: api, port: 8080, targetPort: api}]
{{- end }}
{{- end }}
