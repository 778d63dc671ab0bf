{{- define "feedfs.pod" -}}
automountServiceAccountToken: false
hostNetwork: {{ .Values.hostNetwork }}
dnsPolicy: {{ ternary "ClusterFirstWithHostNet" "ClusterFirst" .Values.hostNetwork }}
priorityClassName: {{ .Values.priorityClassName | quote }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- end }}

{{- define "feedfs.image" -}}
image: {{ required "set image to the one that you built from packaging/Containerfile" .Values.image | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy | quote }}
{{- end }}
