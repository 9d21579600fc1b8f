//! The node's gRPC service: each method checks its request and passes it to init.
//!
//! Who may call what is settled before a request gets here. Only core dumps and backups need /var, so the API
//! answers when that is locked or full.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use ashlar_api::access::OPERATORS;
use ashlar_api::server::{self, caller};
use ashlar_api::tonic::service::Routes;
use ashlar_api::tonic::{self, Status};
use ashlar_api::v1;
use ashlar_api::v1::member_server::MemberServer;
use ashlar_api::v1::node_server::{self, NodeServer};
use ashlar_api::v1::reseal_request::Step;
use ashlar_formats::control::{LogQuery, LogRecord, Power, Problem, Request};
use ashlar_formats::impact::{self, Change, Impact};
use ashlar_formats::node_config::{ConfigRequest, ConfigStatus, NodeConfig, SignedConfig};
use ashlar_formats::revocation;
use ashlar_formats::secret::{SecretRequest, Value};
use ashlar_formats::signed::Envelope;
use ashlar_formats::storage::{
    Added, DiskReport, Identity, MirrorRequest, RecoveryKey, Reseal, StorageRequest, WrappedKey,
};
use ashlar_formats::units::Span;
use ashlar_formats::update::{Contact, UpdateRequest};
use futures_util::stream::{self, BoxStream, StreamExt};
use rustix::time::{ClockId, clock_gettime};
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

use crate::init::{self, PROMPTLY};
use crate::{Node, backup, cluster, core_dumps, debug, gate, metrics};

/// For each kind of access.
const LOG_READERS: usize = 16;
const GATE_TIME: Duration = Duration::from_secs(3);
/// Unlocking or repairing a volume checks its file system.
const STORAGE_TIME: Duration = Duration::from_secs(3600);

type Asked<T> = tonic::Request<T>;
type Answer<T> = Result<tonic::Response<T>, Status>;

pub async fn run(node: Arc<Node>) -> Result<()> {
    let listener = ashlar_daemon::listen(node.api_address);
    node.init
        .report("API", listener.as_ref().err().map(|error| Problem::Failure(format!("the API {error:#}"))))
        .await?;
    let listener = listener?;
    let (keys, owners) = (node.key.subscribe(), node.image.trust.owner.clone());
    let log_readers = std::array::from_fn(|_| Arc::new(Semaphore::new(LOG_READERS)));
    let member = MemberServer::new(cluster::service::Service(node.clone()));
    let update = v1::update_server::UpdateServer::new(crate::update::Service::new(node.clone()));
    let (debug, mut gate) =
        (v1::debug_server::DebugServer::new(debug::Service(node.clone())), node.gate.subscribe());
    // Until then a good certificate would be turned away. The owner is not kept waiting for a stalled disk.
    let _ = tokio::time::timeout(GATE_TIME, gate.wait_for(|gate| gate.revoked.is_some())).await;
    let routes = Routes::new(NodeServer::new(Service { node, log_readers }));
    let routes = routes.add_service(member).add_service(update).add_service(debug);
    Ok(server::serve(listener, keys, server::Trust { owners, cluster: None, gate }, routes).await?)
}

struct Service {
    node: Arc<Node>,
    /// By kind of access.
    log_readers: [Arc<Semaphore>; OPERATORS],
}

impl From<init::Error> for Status {
    fn from(error: init::Error) -> Self {
        match error {
            init::Error::Refused(cause) => Self::failed_precondition(cause),
            error => Self::unavailable(error.to_string()),
        }
    }
}

fn answer<T>(message: T) -> Answer<T> {
    Ok(tonic::Response::new(message))
}

fn done(message: impl Into<String>) -> Answer<v1::Done> {
    answer(v1::Done { message: message.into() })
}

fn signed_config(asked: &Asked<v1::TryConfigRequest>) -> Result<Envelope, Status> {
    Envelope::parse(&asked.get_ref().signed_config)
        .map_err(|error| Status::invalid_argument(format!("the config is refused: {error}")))
}

impl Service {
    async fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T, Status> {
        Ok(self.node.init.call(request, PROMPTLY).await?)
    }

    async fn ask_storage<T: DeserializeOwned>(&self, request: StorageRequest) -> Result<T, Status> {
        Ok(self.node.init.call(Request::Storage(request), STORAGE_TIME).await?)
    }

    async fn change_storage(&self, request: StorageRequest) -> Answer<v1::Done> {
        done(self.ask_storage::<String>(request).await?)
    }

    async fn impact_of_reset(&self, force: bool, dry_run: bool) -> Result<Impact, Status> {
        let mut impact = impact::assess(&Change::Reset(&self.node.init.status().await?.update));
        // A reset that is refused already must not take the cluster's lease.
        let dry_run = dry_run || impact.check().is_err();
        impact
            .effects
            .extend(ashlar_cluster::agent::ask_to_reset(self.node.agent(), force, dry_run).await.effects);
        Ok(impact)
    }

    fn expect_shutdown(&self, then: v1::Power) -> Result<Power, Status> {
        let power = match then {
            v1::Power::Reboot => Power::Reboot,
            v1::Power::Off => Power::Off,
            v1::Power::Unspecified => {
                return Err(Status::invalid_argument("say whether to reboot or power off"));
            }
        };
        self.node.owes_answer.store(true, Ordering::Relaxed);
        Ok(power)
    }
}

#[tonic::async_trait]
impl node_server::Node for Service {
    async fn get_status(&self, asked: Asked<v1::GetStatusRequest>) -> Answer<v1::NodeStatus> {
        let status = self.node.init.status().await?;
        if status.update.on_trial.is_some() {
            self.ask::<()>(Request::Update(UpdateRequest::Reached(Contact::Client(caller(&asked)?.key))))
                .await?;
        }
        let uptime = clock_gettime(ClockId::Boottime);
        answer(v1::NodeStatus {
            time: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            uptime_ms: uptime.tv_sec.unsigned_abs() * 1000 + uptime.tv_nsec.unsigned_abs() / 1_000_000,
            boot_id: self.node.host.kernel_file("/proc/sys/kernel/random/boot_id").trim().into(),
            ..status.into()
        })
    }

    type GetLogsStream = BoxStream<'static, Result<v1::LogRecord, Status>>;

    async fn get_logs(&self, asked: Asked<v1::GetLogsRequest>) -> Answer<Self::GetLogsStream> {
        let place =
            self.log_readers[caller(&asked)?.access as usize].clone().try_acquire_owned().map_err(|_| {
                Status::resource_exhausted(format!(
                    "{LOG_READERS} clients are reading the log already; stop one"
                ))
            })?;
        let v1::GetLogsRequest { source, boots_ago, lines, follow } = asked.into_inner();
        let query = Request::Logs(LogQuery { source, boots_ago, lines, follow });
        let records = self.node.init.follow::<LogRecord>(query).await?;
        let records = stream::try_unfold((records, place), |(mut records, place)| async {
            Ok(records.next().await?.map(|record| (record.into(), (records, place))))
        });
        answer(records.boxed())
    }

    async fn get_config(&self, _: Asked<v1::GetConfigRequest>) -> Answer<v1::GetConfigResponse> {
        let mut config = self.ask::<NodeConfig>(Request::WatchConfig).await?;
        config.cluster.hide_secrets();
        config.updates.iter_mut().for_each(|updates| updates.hide_secrets());
        let json = serde_json::to_string(&config).map_err(|error| Status::internal(error.to_string()))?;
        answer(v1::GetConfigResponse { json })
    }

    async fn get_metrics(&self, _: Asked<v1::GetMetricsRequest>) -> Answer<v1::GetMetricsResponse> {
        answer(v1::GetMetricsResponse { text: metrics::page(&self.node).await? })
    }

    async fn list_disks(&self, _: Asked<v1::ListDisksRequest>) -> Answer<v1::ListDisksResponse> {
        let disks: Vec<DiskReport> = self.ask_storage(StorageRequest::Disks).await?;
        answer(v1::ListDisksResponse { disks: disks.into_iter().map(Into::into).collect() })
    }

    async fn restart_service(&self, asked: Asked<v1::RestartServiceRequest>) -> Answer<v1::Done> {
        let service = asked.into_inner().service;
        self.ask::<()>(Request::Restart { service: service.clone() }).await?;
        done(format!("restarting {service}"))
    }

    async fn shut_down(&self, asked: Asked<v1::ShutDownRequest>) -> Answer<v1::Done> {
        let power = self.expect_shutdown(asked.get_ref().then())?;
        self.ask::<()>(Request::Power(power)).await?;
        done(if power == Power::Off { "the node is powering off" } else { "the node is rebooting" })
    }

    async fn try_config(&self, asked: Asked<v1::TryConfigRequest>) -> Answer<v1::Done> {
        let envelope = signed_config(&asked)?;
        let trial = envelope.claimed::<SignedConfig>().map(|it| it.intent).unwrap_or_default().trial();
        self.ask::<()>(Request::Config(ConfigRequest::Try(envelope))).await?;
        done(format!("the config is on trial, and is undone unless confirmed within {trial}"))
    }

    async fn assess_config(&self, asked: Asked<v1::TryConfigRequest>) -> Answer<v1::Impact> {
        answer(
            self.ask::<Impact>(Request::Config(ConfigRequest::Assess(signed_config(&asked)?))).await?.into(),
        )
    }

    async fn confirm_config(&self, asked: Asked<v1::ConfirmConfigRequest>) -> Answer<v1::ConfigStatus> {
        let confirm = Request::Config(ConfigRequest::Confirm { serial: asked.get_ref().serial });
        answer(self.node.init.call::<ConfigStatus>(confirm, STORAGE_TIME).await?.into())
    }

    async fn set_secret(&self, asked: Asked<v1::SetSecretRequest>) -> Answer<v1::Done> {
        let v1::SetSecretRequest { name, value, roles } = asked.into_inner();
        if !roles.is_empty() {
            return Err(Status::invalid_argument("only a cluster's secret has roles"));
        }
        let request = Request::Secret(SecretRequest::Set { name: name.clone(), value: Value(value) });
        self.node.init.call::<()>(request, 2 * PROMPTLY).await?;
        let storage = self.node.init.status().await?.storage;
        done(match (storage.in_memory, storage.encrypted) {
            (true, _) => {
                format!("set the secret {name}; this node has no disk, so it lasts until the next boot")
            }
            (false, false) => format!("set the secret {name}; this node's storage is not encrypted"),
            (false, true) => format!("set the secret {name}"),
        })
    }

    async fn remove_secret(&self, asked: Asked<v1::SecretName>) -> Answer<v1::Done> {
        let name = asked.into_inner().name;
        self.node
            .init
            .call::<()>(Request::Secret(SecretRequest::Remove { name: name.clone() }), 2 * PROMPTLY)
            .await?;
        done(format!("removed the secret {name}"))
    }

    async fn revoke(&self, asked: Asked<v1::Revocations>) -> Answer<v1::Names> {
        let new = revocation::open(
            &asked.get_ref().signed,
            &self.node.image.trust.owner,
            &self.node.revocations.borrow(),
        );
        let new = new.map_err(Status::invalid_argument)?;
        new.keys().for_each(|name| log::info!("the certificates of {name} are revoked"));
        // It goes on even if the caller has just revoked itself.
        let node = self.node.clone();
        let saved = tokio::spawn(async move { gate::add(&node, new).await }).await;
        saved
            .unwrap_or_else(|panic| Err(panic.into()))
            .map_err(|error| Status::internal(format!("{error:#}")))?;
        answer(v1::Names { names: self.node.gate.borrow().revoked.iter().flatten().cloned().collect() })
    }

    type BackUpServiceStream = BoxStream<'static, Result<v1::Chunk, Status>>;

    async fn back_up_service(
        &self,
        asked: Asked<v1::BackUpServiceRequest>,
    ) -> Answer<Self::BackUpServiceStream> {
        answer(backup::back_up(self.node.clone(), asked.into_inner().service).await?)
    }

    async fn restore_service(&self, asked: Asked<tonic::Streaming<v1::RestorePiece>>) -> Answer<v1::Done> {
        done(format!("restored the data of {}", backup::restore(&self.node, asked.into_inner()).await?))
    }

    type GetCoreDumpStream = BoxStream<'static, Result<v1::CoreDumpPiece, Status>>;

    async fn get_core_dump(&self, asked: Asked<v1::GetCoreDumpRequest>) -> Answer<Self::GetCoreDumpStream> {
        answer(core_dumps::read(&self.node.host, &asked.get_ref().service).await?)
    }

    async fn get_recovery_key(
        &self,
        asked: Asked<v1::GetRecoveryKeyRequest>,
    ) -> Answer<v1::GetRecoveryKeyResponse> {
        let disk = asked.into_inner().disk;
        let wrapped: WrappedKey = self.ask_storage(StorageRequest::RecoveryKey { disk }).await?;
        let encrypted_key = wrapped.ciphertext().map_err(|error| Status::data_loss(error.to_string()))?;
        answer(v1::GetRecoveryKeyResponse { encrypted_key })
    }

    async fn unlock(&self, asked: Asked<v1::UnlockRequest>) -> Answer<v1::Done> {
        let v1::UnlockRequest { disk, recovery_key } = asked.into_inner();
        let key =
            recovery_key.try_into().map_err(|_| Status::invalid_argument("a recovery key is 32 bytes"))?;
        self.change_storage(StorageRequest::Unlock { disk, key: RecoveryKey(key) }).await
    }

    async fn reseal(&self, asked: Asked<v1::ResealRequest>) -> Answer<v1::Done> {
        let reseal = match asked.into_inner().step {
            Some(Step::NextBootWithinSeconds(seconds)) => {
                Reseal::NextBoot { valid_for: Span::seconds(seconds) }
            }
            Some(Step::AddPolicyKey(pem)) => Reseal::AddPolicyKey { pem },
            Some(Step::Finish(_)) => Reseal::Finish,
            None => return Err(Status::invalid_argument("say which step of resealing is meant")),
        };
        self.change_storage(StorageRequest::Reseal(reseal)).await
    }

    async fn repair(&self, asked: Asked<v1::RepairRequest>) -> Answer<v1::Done> {
        self.change_storage(StorageRequest::Repair { disk: asked.into_inner().disk }).await
    }

    async fn add_mirror_disk(
        &self,
        asked: Asked<v1::AddMirrorDiskRequest>,
    ) -> Answer<v1::AddMirrorDiskResponse> {
        let v1::AddMirrorDiskRequest { device, disk, wipe } = asked.into_inner();
        // An update that was judged fit for one disk must not be activated on a mirror.
        let _alone = (self.node.idle_slot.try_lock())
            .map_err(|_| Status::failed_precondition("an update is being written; wait for it"))?;
        let request = StorageRequest::Mirror(MirrorRequest::Add { volume: disk, disk: device, wipe });
        let Added { message, needs_reboot } = self.ask_storage(request).await?;
        answer(v1::AddMirrorDiskResponse { message, needs_reboot })
    }

    async fn keep_mirror_disk(&self, asked: Asked<v1::KeepMirrorDiskRequest>) -> Answer<v1::Done> {
        self.change_storage(StorageRequest::Mirror(MirrorRequest::Keep { disk: asked.into_inner().device }))
            .await
    }

    async fn scrub_mirror(&self, asked: Asked<v1::ScrubMirrorRequest>) -> Answer<v1::Done> {
        self.change_storage(StorageRequest::Mirror(MirrorRequest::Scrub { volume: asked.into_inner().disk }))
            .await
    }

    async fn settle_identity(&self, asked: Asked<v1::SettleIdentityRequest>) -> Answer<v1::Done> {
        let identity = match asked.get_ref().identity() {
            v1::Identity::Moved => Identity::Moved,
            v1::Identity::New => Identity::New,
            v1::Identity::Unspecified => {
                return Err(Status::invalid_argument("say whether the node has moved or is new"));
            }
        };
        self.change_storage(StorageRequest::Identity(identity)).await
    }

    async fn answer_installer(&self, asked: Asked<v1::AnswerInstallerRequest>) -> Answer<v1::Done> {
        self.ask::<()>(Request::Answer(asked.into_inner().answer)).await?;
        done("the installer has the answer; `ashlar node status` shows what it does next")
    }

    async fn assess_reset(&self, asked: Asked<v1::ResetRequest>) -> Answer<v1::Impact> {
        answer(self.impact_of_reset(asked.get_ref().force, true).await?.into())
    }

    async fn reset(&self, asked: Asked<v1::ResetRequest>) -> Answer<v1::Done> {
        let impact = self.impact_of_reset(asked.get_ref().force, false).await?;
        impact.check().map_err(|refusal| Status::failed_precondition(refusal.to_string()))?;
        let then = self.expect_shutdown(asked.get_ref().then())?;
        self.change_storage(StorageRequest::Reset { disks: asked.get_ref().disks, then }).await
    }
}
