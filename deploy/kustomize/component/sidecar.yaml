apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      initContainers:
        - name: larder
          image: wasm-larder:0.1.0
          args: [serve]
          restartPolicy: Always
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - {name: LARDER_CONFIG, value: /etc/larder/larder.yaml}
            - {name: LARDER_CACHE_DIR, value: /var/cache/larder}
            - {name: LARDER_STATE_DIR, value: /var/lib/larder/state}
            - {name: LARDER_SECRETS_DIR, value: /var/run/larder-secrets}
            - {name: LARDER_PROBE_LISTEN, value: "0.0.0.0:7871"}
          ports:
            - {name: larder-metrics, containerPort: 7871}
          # The probe waits for a day, because larder retries a pull sooner than kubelet would restart it.
          startupProbe:
            httpGet: {path: /readyz, port: 7871}
            periodSeconds: 1
            failureThreshold: 86400
          readinessProbe:
            httpGet: {path: /readyz, port: 7871}
            timeoutSeconds: 5
            failureThreshold: 6
          livenessProbe:
            httpGet: {path: /healthz, port: 7871}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 50m, memory: 48Mi}
            limits: {memory: 256Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: larder-config, mountPath: /etc/larder, readOnly: true}
            - {name: larder-cache, mountPath: /var/cache/larder}
            - {name: larder-state, mountPath: /var/lib/larder}
            - {name: larder-pull, mountPath: /var/run/larder-secrets/larder-pull, readOnly: true}
      volumes:
        - {name: larder-config, configMap: {name: larder}}
        - {name: larder-cache, emptyDir: {}}
        - {name: larder-state, emptyDir: {}}
        - {name: larder-pull, secret: {secretName: larder-pull, optional: true}}
