//! A node's own etcd: where it listens, and a client for it.

mod client;
pub mod quota;

pub(crate) use self::client::{Etcd, FILE_LIMIT, key_range, prefix_range};

/// The messages and clients of `proto/etcd.proto`.
#[allow(unused_qualifications, dead_code, clippy::all, reason = "generated")]
pub(crate) mod proto {
    include!("../generated/etcdserverpb.rs");
}

/// The name of its service.
pub const SERVICE: &str = "etcd";
pub const CLIENT_PORT: u16 = 2379;
pub(crate) const PEER_PORT: u16 = ashlar_formats::cluster::ETCD_PEER_PORT;

/// A member's URL holds its node's id, never an address, which may change while there is no quorum to tell.
pub(crate) fn peer_url(node: &str) -> String {
    format!("https://{node}:{PEER_PORT}")
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Member {
    pub member_id: u64,
    pub node: String,
    pub voter: bool,
}
