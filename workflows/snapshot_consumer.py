"""Score rows with a store's latest model. It loads neither Dask nor streamz.

python workflows/snapshot_consumer.py s3://bucket/pca

S3 is configured as usual: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, for MinIO, AWS_ENDPOINT_URL.
"""

import argparse

import numpy as np

from hybridpca import load_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="a folder, or a URL such as s3://bucket/pca")
    model = load_model(parser.parse_args().store)
    print(model)

    # Put your own rows here. These are an average row, and the same with one feature far off.
    rows = np.array([model.mean, model.mean])
    rows[1, 0] += 10 * model.scale[0]
    scores = model.score(rows)
    for name, spe, t2, alarm in zip(["ordinary", "faulty"], scores.spe, scores.t2, scores.alarm, strict=True):
        print(f"{name}: spe={spe:.2f} t2={t2:.2f} alarm={alarm}")


if __name__ == "__main__":
    main()
