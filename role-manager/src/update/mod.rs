//! The role manager's half of an update: it checks the file, fills the inactive slot, and hands over to init.
//!
//! The node asks for what it lacks, and the client answers, so a call never holds more than one piece.

pub mod channel;
mod firmware;
pub mod shim;
mod sources;
mod transfer;

use std::cmp::Ordering;
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ashlar_api::client;
use ashlar_api::server::caller;
use ashlar_api::tonic::{self, Response, Status};
use ashlar_api::v1::update_server::Update;
use ashlar_api::v1::{RollbackOrder, UnstageOrder, UpdateOrder, UpdatePiece, UpdateResult, UpdateStep};
use ashlar_disk::fat::editor::Editor;
use ashlar_formats::control::{Power, Problem, Request};
use ashlar_formats::image::ImageInfo;
use ashlar_formats::impact::{self, Change};
use ashlar_formats::node_config::NodeConfig;
use ashlar_formats::release::{Blob, ESP_LOADER};
use ashlar_formats::signed::PublicKey;
use ashlar_formats::text::printable;
use ashlar_formats::units::{ByteSize, Span};
use ashlar_formats::update::{
    Contact, Header, Places, Rollback, Terms, UpdateRequest, compare_versions, hash_range, read_header,
    read_range,
};
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, MutexGuard, watch};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use self::firmware::{Firmware, second_stage_path};
use self::sources::{Feed, Web};
use self::transfer::{Source, Transfer};
use crate::Node;
use crate::init::PROMPTLY;

const INIT_TIME: Duration = Duration::from_secs(360);
const POLL: Duration = Duration::from_secs(2);

struct Job {
    id: u64,
    step: watch::Receiver<UpdateStep>,
    pieces: SyncSender<(u64, Vec<u8>)>,
    mark_taken: watch::Sender<UpdateStep>,
}

pub struct Service {
    node: Arc<Node>,
    job: Mutex<Option<Job>>,
}

/// All that can be known before a write.
fn judge(
    header: &Header,
    image: &ImageInfo,
    allow_older: bool,
    body_size: u64,
    slot_size: u64,
) -> Result<()> {
    header.check().map_err(anyhow::Error::msg)?;
    let (name, version, needed) =
        (printable(&header.name), printable(&header.version), header.loader_place().end);
    ensure!(
        header.name == image.name,
        "it is an update of the image {name:?}, and this node runs {:?}",
        image.name
    );
    ensure!(body_size >= needed, "it is cut short by {} bytes; copy it again", needed - body_size);
    ensure!(body_size == needed, "it has {} bytes too many; copy it again", body_size - needed);
    ensure!(
        allow_older || compare_versions(&header.version, &image.version) != Ordering::Less,
        "version {version} is older than the node's {}; give --allow-older if you mean it",
        image.version
    );
    ensure!(
        needed <= slot_size,
        "it needs {}, and this node's slots hold {}; make the image smaller, or reinstall it",
        ByteSize(needed),
        ByteSize(slot_size)
    );
    Ok(())
}

fn ask<T: DeserializeOwned>(node: &Node, request: UpdateRequest) -> Result<T> {
    Ok(Handle::current().block_on(node.init.call(Request::Update(request), INIT_TIME))?)
}

fn terms(seconds: u64, accepted: &[String], sender: Option<PublicKey>) -> Result<Terms, Status> {
    if !(15..=86_400).contains(&seconds) {
        return Err(Status::invalid_argument("give a version from 15s to a day to become healthy"));
    }
    Ok(Terms {
        health_timeout: Span::seconds(seconds),
        accept_unhealthy: accepted.iter().cloned().collect(),
        sender,
        from_channel: false,
    })
}

fn update(node: &Node, order: &UpdateOrder, terms: Terms, feed: &mut Feed) -> Result<UpdateResult> {
    let places: Places = ask(node, UpdateRequest::Look)?;
    let size = feed.size_on_the_web().unwrap_or(Ok(order.size))?;
    let (envelope, base) = read_header(size, |range| feed.read(range))?;
    let header: Header = envelope.open(&node.image.trust.release)?;
    ensure!(
        feed.header.is_none_or(|named| named == Blob::of(&envelope.to_bytes())),
        "it is not the update that the channel names; publish again"
    );
    let mut idle = File::options()
        .read(true)
        .write(true)
        .open(&places.idle_slot)
        .context("cannot open the inactive slot")?;
    judge(&header, &node.image, order.allow_older, size - base, idle.seek(SeekFrom::End(0))?)?;
    feed.step.send_modify(|step| step.total = header.root.data_size);
    let status = Handle::current().block_on(node.init.status())?;
    let change = impact::Update {
        status: &status,
        owners: &node.image.trust.owner,
        offers: header.offers.as_ref(),
        etcd: impact::Etcd::Version(node.image.etcd.as_deref()),
        accept_unhealthy: &terms.accept_unhealthy,
    };

    let esp = File::open(&places.esp)?;
    let editor = Editor::open(&esp)?;
    let uki = editor.file(&places.running_uki)?.context("the running UKI is not on the ESP")?;
    let mut result = UpdateResult {
        version: header.version.clone(),
        root_size: header.root.size(),
        ..UpdateResult::default()
    };
    if header.root == places.running_root && hash_range(&uki, 0..uki.size)? == header.uki {
        // Or the next boot would leave the version that was asked for.
        return Ok(UpdateResult { dropped: ask(node, UpdateRequest::Unstage)?, ..result });
    }
    impact::assess(&Change::Update(change)).check()?;
    let loader_path = second_stage_path(&editor)?.unwrap_or(ESP_LOADER.into());
    let loader = editor.file(&loader_path)?.filter(|file| file.size == header.loader.size);
    let loader = loader.and_then(|file| read_range(&file, 0..file.size).ok()).unwrap_or_default();

    log::info!("updating to version {}", header.version);
    let writing = format!("version {} is being written to the inactive slot", printable(&header.version));
    Handle::current().block_on(show_in_status(node, Some(writing)));
    ask::<()>(node, UpdateRequest::Clear)?;
    let running = (&File::options().read(true).write(true).open(&places.running_slot)?, places.running_root);
    let mut transfer = Transfer { header: &header, source: feed, base, idle: &idle, running, fetched: 0 };
    result.fetched_for_root = base + transfer.run((&uki, uki.size), &loader)?;
    result.fetched = base + transfer.fetched;
    // The ESP and the seals may have changed during the transfer.
    let status = Handle::current().block_on(node.init.status())?;
    if let Some(firmware) = Firmware::read(node, &status, &Editor::open(&esp)?)? {
        firmware.check_uki("its UKI", (&idle, header.uki_place()), (&uki, uki.size))?;
        firmware.check_starts("its boot loader", &idle, header.loader_place())?;
    }
    feed.reached(header.root.data_size)?;
    result.number = Some(ask(node, UpdateRequest::Activate { header: header.into(), terms })?);
    Ok(result)
}

async fn show_in_status(node: &Node, writing: Option<String>) {
    let _ = node.init.report("update transfer", writing.map(Problem::Warning)).await;
}

/// After a moment, so that the client can hear the answer.
async fn reboot(node: Arc<Node>) {
    sleep(POLL).await;
    if let Err(error) = node.init.call::<()>(Request::Power(Power::Reboot), PROMPTLY).await {
        log::error!("cannot reboot: {error}");
    }
}

/// While this version is on trial, shows init that its API takes connections.
pub async fn check_api(node: Arc<Node>) -> Result<()> {
    // The last role manager may have ended during a transfer.
    show_in_status(&node, None).await;
    let mut statuses =
        node.init.follow::<ashlar_formats::status::Status>(Request::Status { follow: true }).await?;
    loop {
        match statuses.expect().await?.update {
            update if update.settled => return Ok(()),
            update if update.on_trial.is_some() => break,
            _ => {}
        }
    }
    drop(statuses);
    client::key_at(node.own_api()).await?;
    Ok(node.init.call(Request::Update(UpdateRequest::Reached(Contact::Itself)), PROMPTLY).await?)
}

impl Service {
    pub fn new(node: Arc<Node>) -> Self {
        Self { node, job: Mutex::default() }
    }

    fn alone(&self) -> Result<MutexGuard<'_, ()>, Status> {
        self.node
            .idle_slot
            .try_lock()
            .map_err(|_| Status::failed_precondition("an update is being written; wait for it"))
    }
}

#[tonic::async_trait]
impl Update for Service {
    async fn start(&self, request: tonic::Request<UpdateOrder>) -> Result<Response<UpdateStep>, Status> {
        let (sender, order) = (caller(&request)?.key, request.into_inner());
        let terms = terms(
            order.health_timeout_seconds,
            &order.accept_unhealthy,
            (!order.unattended).then_some(sender),
        )?;
        let (id, node) = (new_id(), self.node.clone());
        let settings =
            node.init.call::<NodeConfig>(Request::WatchConfig, PROMPTLY).await?.updates.unwrap_or_default();
        let web = (!order.url.is_empty()).then(|| Web::new(order.url.clone(), &settings)).transpose();
        let web = web.map_err(|error| Status::failed_precondition(format!("{error:#}")))?;
        let first = UpdateStep { job: id, ..UpdateStep::default() };
        let ((step, steps), (sender, pieces)) = (watch::channel(first.clone()), sync_channel(1));
        *self.job.lock().await = Some(Job { id, step: steps, pieces: sender, mark_taken: step.clone() });
        let mut feed = Feed { step: step.clone(), pieces, web, header: None };
        tokio::spawn(async move {
            let _alone = node.idle_slot.clone().lock_owned().await;
            let updated = node.clone();
            let done = spawn_blocking(move || update(&updated, &order, terms, &mut feed)).await;
            show_in_status(&node, None).await;
            match done.unwrap_or_else(|panic| Err(panic.into())) {
                Ok(result) => step.send_modify(|step| (step.length, step.result) = (0, Some(result))),
                Err(error) => {
                    log::warn!("an update is refused: {error:#}");
                    step.send_modify(|step| step.refusal = format!("{error:#}"));
                }
            }
        });
        Ok(Response::new(first))
    }

    async fn feed(&self, request: tonic::Request<UpdatePiece>) -> Result<Response<UpdateStep>, Status> {
        let UpdatePiece { job: id, offset, data } = request.into_inner();
        let mut steps = {
            let job = self.job.lock().await;
            let job = job.as_ref().ok_or_else(|| Status::unavailable("the node has restarted"))?;
            if job.id != id {
                return Err(Status::aborted("a later update has taken this one's place"));
            }
            let is_awaited = |step: &mut UpdateStep| {
                !data.is_empty()
                    && (step.offset, step.length) == (offset, data.len() as u64)
                    && std::mem::take(&mut step.length) > 0
            };
            if job.mark_taken.send_if_modified(is_awaited) {
                let _ = job.pieces.try_send((offset, data));
            }
            job.step.clone()
        };
        let has_news =
            |step: &UpdateStep| step.length > 0 || step.result.is_some() || !step.refusal.is_empty();
        let _ = timeout(POLL / 2, steps.wait_for(has_news)).await;
        Ok(Response::new(steps.borrow().clone()))
    }

    async fn roll_back(
        &self,
        request: tonic::Request<RollbackOrder>,
    ) -> Result<Response<UpdateResult>, Status> {
        let (order, node) = (request.get_ref(), self.node.clone());
        let terms =
            terms(order.health_timeout_seconds, &order.accept_unhealthy, Some(caller(&request)?.key))?;
        let _alone = self.alone()?;
        let work = spawn_blocking(move || {
            // A version on trial is given up without a look: the one before it booted this machine last.
            if let Ok(Places { esp, previous_uki: Some(path), running_uki, .. }) =
                ask(&node, UpdateRequest::Look)
            {
                let (device, status) = (File::open(esp)?, Handle::current().block_on(node.init.status())?);
                let esp = Editor::open(&device)?;
                let uki = esp.file(&path)?.context("the previous UKI has gone")?;
                let running = esp.file(&running_uki)?.context("the running UKI is not on the ESP")?;
                if let Some(firmware) = Firmware::read(&node, &status, &esp)? {
                    firmware.check_uki(
                        "the previous version",
                        (&uki, 0..uki.size),
                        (&running, running.size),
                    )?;
                }
            }
            ask::<Rollback>(&node, UpdateRequest::RollBack(terms))
        });
        let done = work.await.unwrap_or_else(|panic| Err(panic.into()));
        let Rollback { version, number } =
            done.map_err(|error| Status::failed_precondition(format!("{error:#}")))?;
        if number.is_some() {
            tokio::spawn(reboot(self.node.clone()));
        }
        Ok(Response::new(UpdateResult { version, number, ..UpdateResult::default() }))
    }

    async fn unstage(&self, _: tonic::Request<UnstageOrder>) -> Result<Response<UpdateResult>, Status> {
        let _alone = self.alone()?;
        let dropped = self.node.init.call(Request::Update(UpdateRequest::Unstage), INIT_TIME).await?;
        Ok(Response::new(UpdateResult {
            version: self.node.image.version.clone(),
            dropped,
            ..UpdateResult::default()
        }))
    }
}

fn new_id() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ())
}
