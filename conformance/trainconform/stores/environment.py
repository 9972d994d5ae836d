"""The variables that lead a job's S3 client to the proxy, and keep it from the user's clouds."""

from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

ACCESS_KEY = "trainconform-dummy-id"
SECRET_KEY = "trainconform-dummy-secret"
REGION = "us-east-1"

_REMOVED = (
    *("AWS_", "AMAZON_", "BOTO_", "S3_", "FSSPEC_", "TENSORSTORE_S3_", "TENSORSTORE_GCS_"),
    *("GOOGLE_", "GCLOUD_", "CLOUDSDK_", "GCE_", "GCS_", "GCSFS_", "SERVICE_ACCOUNT"),
    *("AZURE_", "IDENTITY_", "MSI_", "IMDS_"),
)
# These set how the job copes with errors, which is under test.
_KEPT = ("AWS_MAX_ATTEMPTS", "AWS_RETRY_MODE")


def isolated(base: Mapping[str, str], endpoint: str, empty: Path) -> dict[str, str]:
    """A whole environment. `empty` is an empty folder, in which clients look for their settings."""
    # obstore and fsspec ignore case.
    kept = {
        name: value for name, value in base.items() if name in _KEPT or not name.upper().startswith(_REMOVED)
    }
    address = urlsplit(endpoint)
    exempt = [each for name in ("no_proxy", "NO_PROXY") for each in base.get(name, "").split(",") if each]
    direct = "*" if "*" in exempt else ",".join(dict.fromkeys([*exempt, str(address.hostname)]))
    return kept | {
        **dict.fromkeys(
            ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "S3_ENDPOINT_URL", "S3_ENDPOINT"], endpoint
        ),
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        **dict.fromkeys(["AWS_REGION", "AWS_DEFAULT_REGION"], REGION),
        **dict.fromkeys(["AWS_ALLOW_HTTP", "AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK"], "true"),
        **dict.fromkeys(["no_proxy", "NO_PROXY"], direct),
        **dict.fromkeys(
            [
                "AWS_CONFIG_FILE",
                "AWS_SHARED_CREDENTIALS_FILE",
                "BOTO_CONFIG",
                "GOOGLE_APPLICATION_CREDENTIALS",
            ],
            str(empty / "none"),
        ),
        **dict.fromkeys(["FSSPEC_CONFIG_DIR", "CLOUDSDK_CONFIG", "AZURE_CONFIG_DIR"], str(empty)),
        # A client that has no switch for its metadata look-ups asks the proxy, which refuses.
        **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], address.netloc),
        **dict.fromkeys(
            [
                "AWS_EC2_METADATA_SERVICE_ENDPOINT",
                "AWS_METADATA_ENDPOINT",
                "AZURE_POD_IDENTITY_AUTHORITY_HOST",
                "IDENTITY_ENDPOINT",
            ],
            endpoint,
        ),
    }
