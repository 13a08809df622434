# For the SKAB water pump's files: hybridpca run FILE --config workflows/pump.yaml
store: pump-models
time_column: datetime
window: 30min
slide: 5min
components: 4
out: pump.parquet
