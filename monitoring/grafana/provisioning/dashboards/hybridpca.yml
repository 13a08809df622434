apiVersion: 1
providers:
  - name: hybridpca
    folder: hybridpca
    folderUid: hybridpca
    type: file
    options: {path: /var/lib/grafana/dashboards}
