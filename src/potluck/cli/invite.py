import os

from potluck.cli import connection
from potluck.cli.arguments import Json
from potluck.cli.output import note, print_json
from potluck.core.errors import InvalidRequestError
from potluck.node.home import Home


def invite(json: Json = False) -> None:
    """Print the line that joins another machine to this cluster."""
    from potluck.mesh.identity import IDENTITY_FILE, load_identity
    from potluck.mesh.invitation import Invitation

    cluster = connection.running().cluster()
    # The secret comes from the disk: the API never hands it out.
    home = Home.default().path
    identity = load_identity(home, None) if (home / IDENTITY_FILE).exists() else None
    ours = identity and identity.node_id in {node.id for node in cluster.nodes}
    secret = identity.secret if identity and ours else os.environ.get("POTLUCK_SECRET")
    if not secret:
        raise InvalidRequestError(
            f"{home} doesn't hold {cluster.node}'s secret. Run `potluck invite` on a member, as "
            "the user and with the POTLUCK_HOME that its node has."
        )
    code = Invitation(secret, cluster.addresses).code()
    line = f"potluck up --join {code}"
    if json:
        print_json({"command": line, "code": code, "addresses": cluster.addresses})
    else:
        note("Run this on the other machine. It holds the cluster's secret, so keep it private.")
        print(line)
