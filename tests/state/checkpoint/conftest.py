from tests.storage.minio import bucket, minio, place

__all__ = ["bucket", "minio", "place"]
