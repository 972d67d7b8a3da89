"""Restrict each request to what its sender's role allows."""

from raspireader_pad.config import Role
from raspireader_pad.service.messages import BadRequest, CancelRequest, StatusRequest, VerifyRequest

type _Request = VerifyRequest | CancelRequest | StatusRequest | BadRequest


def authorize_request(request: _Request, role: Role | None) -> _Request:
    """Return `request` if `role` allows it, otherwise a `BadRequest`. `role` is None for a revoked key."""
    if role == "kiosk" or isinstance(request, BadRequest):
        return request
    if role is None:
        return BadRequest(request.id, "permission denied: this key is no longer in client_keys")
    if isinstance(request, StatusRequest):
        return request
    return BadRequest(request.id, f"permission denied: a key with the role {role} may only request status")
