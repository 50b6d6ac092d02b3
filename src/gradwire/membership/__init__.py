"""Who is in the job, in which generation, and a small store that they share. Needs no torch.

These are the names that a worker, a server or a feeder needs. `protocol` and `records` hold what `client`
and `coordinator` share.
"""

from gradwire.membership.client.member import Member
from gradwire.membership.joining import join
from gradwire.membership.protocol import Generation
from gradwire.membership.records import MemberRecord

__all__ = ["Generation", "Member", "MemberRecord", "join"]
