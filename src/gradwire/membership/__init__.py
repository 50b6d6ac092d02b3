"""Who is in the job, in which generation, and a small store that they share. Needs no torch."""

from gradwire.membership.client.member import Member
from gradwire.membership.coordinator.server import Coordinator
from gradwire.membership.joining import join
from gradwire.membership.protocol import Generation
from gradwire.membership.records import MemberRecord

__all__ = ["Coordinator", "Generation", "Member", "MemberRecord", "join"]
