"""S3 under an access policy that is limited to one prefix. Importing this needs `s3fs`."""

from typing import Any

from s3fs import S3FileSystem  # type: ignore[import-untyped]


class PrefixFileSystem(S3FileSystem):  # type: ignore[misc]
    """Checks the existence of a key without permissions on its parents or on the bucket."""

    async def _info(self, path: str, *args: Any, **kwargs: Any) -> Any:
        """Fall back to a listing: under a prefix policy, HEAD of a missing key may return 403.

        A directory is such a key too. An existing file that can't be read stays an error.
        """
        try:
            return await super()._info(path, *args, **kwargs)
        except PermissionError:
            bucket, key, _ = self.split_path(path)
            if await self._find_first_key(bucket, f"{key}/"):
                return {"name": f"{bucket}/{key}", "type": "directory", "size": 0}
            if await self._is_listed(bucket, key):
                raise
            raise FileNotFoundError(path) from None

    async def _is_listed(self, bucket: str, key: str) -> bool:
        try:
            return await self._find_first_key(bucket, key) == key
        except PermissionError:  # `key` is the policy's prefix, without its final slash
            return False

    async def _find_first_key(self, bucket: str, prefix: str) -> str | None:
        reply = await self._call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1)
        return next((item["Key"] for item in reply.get("Contents", ())), None)
