//! Finds the node config, puts it in force, and keeps it.
//!
//! ```text
//! ESP, fw_cfg, netboot server, saved copies ─→ ledger ←─ trial, confirmation ─ API
//!                                                ├─→ node.config, sysctls
//!                                                └─→ copies in /var and on the ESP
//! ```
//!
//! A trial lives only in init's memory. So it is undone on time even if the role manager has died, and by any
//! reboot. The copy on the ESP keeps a node at its address while /var is locked.

mod esp;
mod ledger;
mod sources;
mod sysctls;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ashlar_formats::disk::{ESP_NUMBER, partition_device};
use ashlar_formats::node_config::{
    ConfigRequest, ConfigSource, Machine, NodeConfig, SignedConfig, TRIAL, services_of,
};
use ashlar_formats::signed::{self, Envelope};
use ashlar_formats::storage::VolumeState;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use self::ledger::{Accepted, Ledger, Refusal};
use self::sources::{DISK_TIME, IN_STATE};
use self::sysctls::Sysctls;
use crate::duty::{self, lock};
use crate::node::{Node, Origin};
use crate::{devices, files};

/// How long a config that names a MAC address waits for that port's driver.
const PORT_TIME: Duration = Duration::from_secs(30);
const SAVE_AGAIN_AFTER: Duration = Duration::from_secs(60);

static LEDGER: LazyLock<watch::Sender<Ledger>> = LazyLock::new(watch::Sender::default);
/// Held while the ledger changes, so that a trial cannot end while it is being saved.
static COPIES: tokio::sync::Mutex<Copies> =
    tokio::sync::Mutex::const_new(Copies { esp: None, state: None, has_joined: false });
static AWAITS_STATE: AtomicBool = AtomicBool::new(false);
static SYSCTLS: Mutex<Sysctls> = Mutex::new(Sysctls::new());
/// By what they are about.
static WARNINGS: Mutex<BTreeMap<&str, Vec<String>>> = Mutex::new(BTreeMap::new());

/// The serials of the copies that the node has saved.
struct Copies {
    /// Of each of the two. None if there is no ESP that is safe to write to.
    esp: Option<[Option<u64>; 2]>,
    state: Option<u64>,
    /// Then no ticket is saved on the ESP, which is not encrypted.
    has_joined: bool,
}

/// The signed config that the node keeps, if it has any but the image's own. Never one on trial.
pub fn envelope() -> Option<Envelope> {
    LEDGER.borrow().kept().map(|kept| Envelope::clone(&kept.envelope))
}

/// Whether the copy in /var has yet to be read. It may be the only one that names a service's disks.
pub fn may_be_outdated() -> bool {
    AWAITS_STATE.load(Ordering::Relaxed)
}

/// Awaited before any duty starts. `node.config` begins as the default from the image.
pub async fn load(node: &Arc<Node>) -> Result<()> {
    AWAITS_STATE.store(true, Ordering::Relaxed);
    let mut copies = COPIES.lock().await;
    let mut search = Search { node, ports_by: Instant::now() + PORT_TIME };
    match &node.origin {
        Origin::Disk { disk, .. } | Origin::Medium { disk } => {
            let device = Path::new("/dev").join(disk);
            match duty::blocking("reading the ESP", DISK_TIME, move || esp::read(&device)).await {
                Ok(esp::Found { given, copies: [first, second] }) => {
                    search.consider(ConfigSource::Esp, Ok(given)).await;
                    let first = search.consider(ConfigSource::Saved, Ok(first)).await;
                    copies.esp = Some([first, search.consider(ConfigSource::Saved, Ok(second)).await]);
                }
                Err(error) => drop(search.consider(ConfigSource::Esp, Err(error)).await),
            }
        }
        Origin::Network(session) => {
            search.consider(ConfigSource::Netboot, Ok(session.node_config().map(Envelope::to_bytes))).await;
        }
    }
    search.consider(ConfigSource::FwCfg, sources::fw_cfg().await).await;
    publish(node);
    set_sysctls(node).await;
    Ok(())
}

pub async fn run(node: Arc<Node>) -> Result<()> {
    tokio::try_join!(end_trials(&node), follow_devices(&node), keep_copies(&node)).map(drop)
}

pub async fn handle(node: &Arc<Node>, request: ConfigRequest) -> Result<serde_json::Value> {
    let mut copies = COPIES.lock().await;
    match request {
        ConfigRequest::Try(envelope) => {
            begin_trial(node, &envelope).context("the config is refused")?;
            Ok(serde_json::Value::Null)
        }
        ConfigRequest::Confirm { serial } => {
            let unsaved = LEDGER.borrow().to_confirm(serial)?;
            if let Some(trial) = unsaved {
                // Whatever is there, the owner has now said what is to replace it.
                copies.state = copies.state.filter(|saved| *saved < serial);
                let faults = copies.save(node, &trial).await;
                let is_saved = copies.state == Some(serial) || copies.on_esp() == Some(serial);
                ensure!(is_saved, "the config cannot be saved, and will be undone: {}", faults.join("; "));
                warn(node, "copies", faults);
                LEDGER.send_modify(|ledger| ledger.keep(trial));
                log::info!("node config {serial} is confirmed");
                publish(node);
            }
            Ok(serde_json::to_value(&node.status.borrow().config)?)
        }
        ConfigRequest::EraseTicket => {
            copies.has_joined = true;
            if let Origin::Disk { disk, .. } = &node.origin {
                let partition = partition_device(disk, ESP_NUMBER);
                if duty::blocking("erasing it", DISK_TIME, move || esp::erase_tickets(&partition)).await? {
                    log::info!("erased the used ticket on the ESP");
                }
            }
            Ok(serde_json::Value::Null)
        }
    }
}

fn begin_trial(node: &Node, envelope: &Envelope) -> Result<()> {
    let offered =
        ledger::judge(&envelope.to_bytes(), ConfigSource::Api, &node.image, &sources::machine_names())?;
    offered.config.check(&node.image.roles.keys().map(String::as_str).collect::<Vec<_>>())?;
    services_of(&node.image.roles, &offered.config.roles)?;
    let mut ledger = LEDGER.borrow().clone();
    ledger.begin_trial(offered, Instant::now())?;
    LEDGER.send_replace(ledger);
    warn(node, "trial", Vec::new());
    publish(node);
    Ok(())
}

struct Search<'a> {
    node: &'a Node,
    ports_by: Instant,
}

impl Search<'_> {
    /// Keeps what was found if it is good and the latest, and gives its serial if it is good.
    async fn consider(&mut self, source: ConfigSource, found: Result<Option<Vec<u8>>>) -> Option<u64> {
        let judged = match found.transpose()? {
            Ok(bytes) => self.judge(source, &bytes).await.map_err(Into::into),
            Err(error) => Err(error),
        };
        match judged {
            Ok(accepted) => {
                let serial = accepted.serial;
                LEDGER.send_modify(|ledger| ledger.keep(accepted));
                Some(serial)
            }
            Err(error) => {
                let mut ignored = lock(&WARNINGS).get("ignored").cloned().unwrap_or_default();
                let warning = format!("ignored the node config from {source}: {error:#}");
                if !ignored.contains(&warning) {
                    ignored.push(warning);
                }
                warn(self.node, "ignored", ignored);
                None
            }
        }
    }

    async fn judge(&self, source: ConfigSource, bytes: &[u8]) -> Result<Accepted, Refusal> {
        loop {
            let judge = || ledger::judge(bytes, source, &self.node.image, &sources::machine_names());
            match judge() {
                Err(Refusal::OtherMachine(Machine::Mac(_))) if Instant::now() < self.ports_by => {}
                verdict => return verdict,
            }
            let quiet = devices::settled(Duration::from_secs(2), PORT_TIME);
            tokio::select! {
                _ = timeout_at(self.ports_by, quiet) => return judge(),
                () = port_appears(sources::machine_names().len()) => {}
            }
        }
    }
}

async fn port_appears(known: usize) {
    let mut changes = devices::changes();
    while sources::machine_names().len() == known && changes.changed().await.is_ok() {}
}

/// Makes the node follow the ledger.
fn publish(node: &Node) {
    let (in_force, on_trial) = {
        let ledger = LEDGER.borrow();
        (ledger.in_force().cloned(), ledger.deadline().is_some())
    };
    let (config, serial, source) = match in_force {
        Some(Accepted { config, serial, source, .. }) => (config, serial, source),
        None => (Arc::new(node.image.node.clone()), 0, ConfigSource::Image),
    };
    if node.status.borrow().config.serial != serial {
        log::info!("using node config {serial} from {source}{}", if on_trial { ", on trial" } else { "" });
    }
    node.update(|status| {
        (status.config.source, status.config.serial, status.config.on_trial) = (source, serial, on_trial);
    });
    // After an update the image may lack a role. The rest of the config still holds, the network above all.
    match services_of(&node.image.roles, &config.roles) {
        Ok(_) => node.recover("config"),
        Err(error) => node.fail("config", &format!("{}; apply a config that fits it", error.problem)),
    }
    node.config.send_if_modified(|current: &mut Arc<NodeConfig>| {
        let differs = *current != config;
        *current = config;
        differs
    });
}

/// Replaces the warnings about one thing. New ones go to the console too.
fn warn(node: &Node, about: &'static str, warnings: Vec<String>) {
    let mut all = lock(&WARNINGS);
    let before = all.insert(about, warnings).unwrap_or_default();
    all[about].iter().filter(|warning| !before.contains(warning)).for_each(|warning| log::warn!("{warning}"));
    node.update(|status| status.config.warnings = all.values().flatten().cloned().collect());
}

async fn end_trials(node: &Node) -> Result<()> {
    let mut ledger = LEDGER.subscribe();
    loop {
        let deadline = ledger.wait_for(|ledger| ledger.deadline().is_some()).await?.deadline();
        sleep_until(deadline.unwrap_or_else(Instant::now)).await;
        let _copies = COPIES.lock().await;
        if LEDGER.send_if_modified(|ledger| ledger.expire(Instant::now())) {
            warn(
                node,
                "trial",
                vec![format!("an applied config was not confirmed within {TRIAL}, and was undone")],
            );
            publish(node);
        }
    }
}

async fn follow_devices(node: &Node) -> Result<()> {
    let (mut configs, mut devices) = (node.config.subscribe(), devices::changes());
    loop {
        set_sysctls(node).await;
        let names = sources::machine_names().into_iter().collect();
        node.update(|status| status.config.machine = names);
        tokio::select! {
            changed = configs.changed() => changed?,
            changed = devices.changed() => {
                changed?;
                // Devices come in bursts.
                sleep(Duration::from_millis(250)).await;
                devices.mark_unchanged();
            }
        }
    }
}

async fn set_sysctls(node: &Node) {
    let config = node.config.borrow().clone();
    let set = move || Ok(lock(&SYSCTLS).reconcile(Path::new("/proc/sys"), &config.sysctls));
    let problems = duty::blocking("setting sysctls", DISK_TIME, set).await;
    warn(node, "sysctls", problems.unwrap_or_else(|error| vec![format!("{error:#}")]));
}

/// Once /var is there, looks at the copy in it, and then sees to it that both copies are of the kept config.
async fn keep_copies(node: &Node) -> Result<()> {
    node.state_mounted().await;
    {
        let mut copies = COPIES.lock().await;
        let found = sources::file(IN_STATE.into()).await;
        // A copy that this version cannot obey may be the right one again after an update or a rollback.
        let claimed = found.as_ref().ok().and_then(|bytes| Envelope::parse(bytes.as_ref()?).ok());
        copies.state =
            claimed.map(|envelope| envelope.claimed().map_or(u64::MAX, |c: SignedConfig| c.serial));
        Search { node, ports_by: Instant::now() }.consider(ConfigSource::Saved, found).await;
        publish(node);
        AWAITS_STATE.store(false, Ordering::Relaxed);
        // Wakes the services, even if nothing has changed.
        node.status.send_modify(|_| ());
    }
    let mut ledger = LEDGER.subscribe();
    loop {
        let mut copies = COPIES.lock().await;
        let kept = ledger.borrow_and_update().kept().cloned();
        let faults = match kept {
            Some(kept) => copies.save(node, &kept).await,
            None => Vec::new(),
        };
        drop(copies);
        let failed = !faults.is_empty();
        warn(node, "copies", faults);
        tokio::select! {
            changed = ledger.changed() => changed?,
            () = sleep(SAVE_AGAIN_AFTER), if failed => {}
        }
    }
}

impl Copies {
    fn on_esp(&self) -> Option<u64> {
        self.esp?.into_iter().max()?
    }

    /// Writes the copies that are older than `config`, and says which could not be.
    async fn save(&mut self, node: &Node, config: &Accepted) -> Vec<String> {
        let results = [
            self.save_in_state(node, config).await.context("the node config is not saved in /var"),
            self.save_on_esp(node, config).await.context("the node config is not saved on the ESP"),
        ];
        results.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect()
    }

    async fn save_in_state(&mut self, node: &Node, config: &Accepted) -> Result<()> {
        if self.state < Some(config.serial) {
            let state = node.status.borrow().storage.state;
            ensure!(state == VolumeState::Mounted, "the volume is {state}");
            let bytes = config.envelope.to_bytes();
            duty::blocking("saving it", DISK_TIME, move || files::replace(IN_STATE.as_ref(), &bytes, 0o600))
                .await?;
            self.state = Some(config.serial);
        }
        Ok(())
    }

    async fn save_on_esp(&mut self, node: &Node, config: &Accepted) -> Result<()> {
        let Origin::Disk { disk, .. } = &node.origin else { return Ok(()) };
        if config.source == ConfigSource::Esp || self.on_esp() >= Some(config.serial) {
            return Ok(());
        }
        let Some(serials) = &mut self.esp else { bail!("it could not be read at boot") };
        let older = usize::from(serials[1] < serials[0]);
        let (partition, mut bytes) = (partition_device(disk, ESP_NUMBER), config.envelope.to_bytes());
        if self.has_joined {
            signed::erase_secret(&mut bytes);
        }
        duty::blocking("saving it", DISK_TIME, move || esp::save(&partition, older, &bytes)).await?;
        serials[older] = Some(config.serial);
        Ok(())
    }
}
