//! Calls to this node's own etcd. Each has a deadline.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use ashlar_api::authority::ETCD_ROOT;
use ashlar_api::identity::Identity;
use ashlar_api::tonic::transport::Channel;
use ashlar_api::tonic::{Code, Response, Status, Streaming};
use ashlar_api::{Fingerprint, client};
use futures_util::{StreamExt, stream};
use tokio::time::timeout;

use super::proto::alarm_request::AlarmAction;
use super::proto::auth_client::AuthClient;
use super::proto::cluster_client::ClusterClient;
use super::proto::compare::CompareTarget;
use super::proto::kv_client::KvClient;
use super::proto::maintenance_client::MaintenanceClient;
use super::proto::watch_client::WatchClient;
use super::proto::{self as pb, request_op};
use super::{Member, peer_url};

const LARGEST_REPLY: usize = 256 << 20;
/// Here Kubernetes's watch caches learn what has been compacted.
const COMPACTED_KEY: &str = "compact_rev_key";
/// For work that rewrites etcd's file.
pub const FILE_LIMIT: Duration = Duration::from_secs(300);

pub fn key_range(key: &str) -> pb::RangeRequest {
    pb::RangeRequest { key: key.into(), range_end: Vec::new() }
}

/// All keys that begin with `prefix`, which ends with a slash.
pub fn prefix_range(prefix: &str) -> pb::RangeRequest {
    pb::RangeRequest { key: prefix.into(), range_end: format!("{}0", prefix.trim_end_matches('/')).into() }
}

#[derive(Clone)]
pub struct Etcd {
    channel: Channel,
    /// Long enough for an election.
    pub patience: Duration,
}

/// Whatever etcd's own code was, to the curator's client it means: try again, perhaps elsewhere.
async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, Status> {
    match timeout(limit, call).await {
        Ok(Ok(response)) => Ok(response.into_inner()),
        Ok(Err(status)) if status.code() == Code::ResourceExhausted => Err(Status::unavailable(
            "etcd is full; the curators drop its history, and if it stays full, delete objects in Kubernetes",
        )),
        Ok(Err(status)) => Err(Status::unavailable(format!("etcd: {}", status.message()))),
        Err(_) => Err(Status::unavailable("etcd does not answer; it may have lost its quorum")),
    }
}

impl Etcd {
    pub async fn connect(
        address: SocketAddr,
        identity: &Identity,
        key: &Fingerprint,
        patience: Duration,
    ) -> Result<Self> {
        Ok(Self { channel: client::channel(address, Some(identity), key).await?, patience })
    }

    fn kv(&self) -> KvClient<Channel> {
        KvClient::new(self.channel.clone()).max_decoding_message_size(LARGEST_REPLY)
    }

    fn cluster(&self) -> ClusterClient<Channel> {
        ClusterClient::new(self.channel.clone())
    }

    fn maintenance(&self) -> MaintenanceClient<Channel> {
        MaintenanceClient::new(self.channel.clone())
    }

    /// Sees every write that was acknowledged before it began, so it succeeds only with a quorum.
    pub async fn read(&self, range: pb::RangeRequest) -> Result<pb::RangeResponse, Status> {
        within(self.patience, self.kv().range(range)).await
    }

    /// Writes only if `key` last changed at `revision`. Gives the new revision if it did.
    pub async fn write_if(
        &self,
        key: &str,
        revision: i64,
        writes: Vec<(String, Option<Vec<u8>>)>,
    ) -> Result<Option<i64>, Status> {
        let unchanged =
            pb::Compare { target: CompareTarget::Mod.into(), key: key.into(), mod_revision: Some(revision) };
        let operation = |(key, value): (String, Option<Vec<u8>>)| pb::RequestOp {
            request: Some(match value {
                Some(value) => request_op::Request::RequestPut(pb::PutRequest { key: key.into(), value }),
                None => request_op::Request::RequestDeleteRange(pb::DeleteRangeRequest { key: key.into() }),
            }),
        };
        let transaction =
            pb::TxnRequest { compare: vec![unchanged], success: writes.into_iter().map(operation).collect() };
        let done = within(self.patience, self.kv().txn(transaction)).await?;
        Ok(done.succeeded.then(|| done.header.unwrap_or_default().revision))
    }

    pub async fn watch(
        &self,
        pb::RangeRequest { key, range_end }: pb::RangeRequest,
        start_revision: i64,
    ) -> Result<Streaming<pb::WatchResponse>, Status> {
        let request = pb::WatchRequest {
            create_request: Some(pb::WatchCreateRequest { key, range_end, start_revision }),
        };
        let mut client = WatchClient::new(self.channel.clone()).max_decoding_message_size(LARGEST_REPLY);
        within(self.patience, client.watch(stream::iter([request]).chain(stream::pending()))).await
    }

    /// Lets `user` touch only the keys below `prefix`. Access control is turned on last, so it is done once
    /// that is on.
    pub async fn confine(&self, user: &str, prefix: &str) -> Result<(), Status> {
        fn unless_it_exists<T>(result: Result<T, Status>) -> Result<(), Status> {
            match result {
                Err(status) if !status.message().contains("already exists") => Err(status),
                _ => Ok(()),
            }
        }
        let mut auth = AuthClient::new(self.channel.clone());
        if within(self.patience, auth.auth_status(pb::AuthStatusRequest {})).await?.enabled {
            return Ok(());
        }
        for name in [ETCD_ROOT, user] {
            let options = Some(pb::UserAddOptions { no_password: true });
            let add_user = auth.user_add(pb::AuthUserAddRequest { name: name.into(), options });
            unless_it_exists(within(self.patience, add_user).await)?;
            let add_role = auth.role_add(pb::AuthRoleAddRequest { name: name.into() });
            unless_it_exists(within(self.patience, add_role).await)?;
            let grant = pb::AuthUserGrantRoleRequest { user: name.into(), role: name.into() };
            within(self.patience, auth.user_grant_role(grant)).await?;
        }
        // An API server watches the second even when it does not compact.
        for pb::RangeRequest { key, range_end } in
            [prefix_range(&format!("{prefix}/")), key_range(COMPACTED_KEY)]
        {
            let perm =
                Some(pb::Permission { perm_type: pb::permission::Type::Readwrite.into(), key, range_end });
            let grant = pb::AuthRoleGrantPermissionRequest { name: user.into(), perm };
            within(self.patience, auth.role_grant_permission(grant)).await?;
        }
        within(self.patience, auth.auth_enable(pb::AuthEnableRequest {})).await.map(drop)
    }

    pub async fn members(&self) -> Result<Vec<Member>, Status> {
        let member = |member: pb::Member| {
            let host =
                member.peer_urls.first().and_then(|url| url.strip_prefix("https://")?.split(':').next());
            Member { member_id: member.id, node: host.unwrap_or_default().into(), voter: !member.is_learner }
        };
        Ok(within(self.patience, self.cluster().member_list(pb::MemberListRequest {}))
            .await?
            .members
            .into_iter()
            .map(member)
            .collect())
    }

    pub async fn add_learner(&self, node: &str) -> Result<(), Status> {
        within(
            self.patience,
            self.cluster()
                .member_add(pb::MemberAddRequest { peer_urls: vec![peer_url(node)], is_learner: true }),
        )
        .await
        .map(drop)
    }

    /// Etcd refuses until the learner has caught up.
    pub async fn promote(&self, id: u64) -> Result<(), Status> {
        within(self.patience, self.cluster().member_promote(pb::MemberPromoteRequest { id })).await.map(drop)
    }

    pub async fn remove(&self, id: u64) -> Result<(), Status> {
        within(self.patience, self.cluster().member_remove(pb::MemberRemoveRequest { id })).await.map(drop)
    }

    pub async fn move_leader(&self, id: u64) -> Result<(), Status> {
        within(self.patience, self.maintenance().move_leader(pb::MoveLeaderRequest { target_id: id }))
            .await
            .map(drop)
    }

    pub async fn status(&self) -> Result<pb::StatusResponse, Status> {
        within(self.patience, self.maintenance().status(pb::StatusRequest {})).await
    }

    pub async fn snapshot(&self) -> Result<Streaming<pb::SnapshotResponse>, Status> {
        within(FILE_LIMIT, self.maintenance().snapshot(pb::SnapshotRequest {})).await
    }

    pub async fn compact(&self, revision: i64) -> Result<(), Status> {
        let last = self.read(key_range(COMPACTED_KEY)).await?.kvs.first().map_or(0, |pair| pair.mod_revision);
        let note = vec![(COMPACTED_KEY.into(), Some(revision.to_string().into()))];
        // A full etcd refuses this, and must be compacted all the same.
        let _ = self.write_if(COMPACTED_KEY, last, note).await;
        match within(FILE_LIMIT, self.kv().compact(pb::CompactionRequest { revision, physical: true })).await
        {
            Err(status) if !status.message().contains("has been compacted") => Err(status),
            _ => Ok(()),
        }
    }

    pub async fn defragment(&self) -> Result<(), Status> {
        within(FILE_LIMIT, self.maintenance().defragment(pb::DefragmentRequest {})).await.map(drop)
    }

    /// The members that have stopped all writes by reaching the quota.
    pub async fn full_members(&self) -> Result<Vec<u64>, Status> {
        let alarms =
            within(self.patience, self.maintenance().alarm(pb::AlarmRequest::default())).await?.alarms;
        Ok(alarms
            .iter()
            .filter(|alarm| alarm.alarm() == pb::AlarmType::Nospace)
            .map(|alarm| alarm.member_id)
            .collect())
    }

    pub async fn clear_full(&self, member_id: u64) -> Result<(), Status> {
        let request = pb::AlarmRequest {
            action: AlarmAction::Deactivate.into(),
            member_id,
            alarm: pb::AlarmType::Nospace.into(),
        };
        within(self.patience, self.maintenance().alarm(request)).await.map(drop)
    }
}
