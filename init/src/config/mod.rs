//! Finds the node config, puts it in force, and keeps it.
//!
//! ```text
//! ESP, fw_cfg, NoCloud, netboot server, saved copies ─→ ledger ←─ trial, confirmation ─ API
//!                                                         ├─→ node.config, sysctls
//!                                                         └─→ copies in /var and on the ESP
//! ```
//!
//! A trial lives only in init's memory. So it is undone on time even if the role manager has died, and by any
//! reboot. The copy on the ESP keeps a node at its address while /var is locked.

mod copies;
mod esp;
mod ledger;
mod nocloud;
mod sources;
mod sysctls;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ashlar_formats::firewall::FirewallState;
use ashlar_formats::impact::{self, Change, Impact};
use ashlar_formats::node_config::{
    ConfigRequest, ConfigSource, Machine, NodeConfig, SignedConfig, services_of,
};
use ashlar_formats::signed::Envelope;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use self::copies::Copies;
pub use self::esp::erase_tickets;
use self::ledger::{Accepted, Ledger, Lost, Refusal};
use self::sources::{DISK_TIME, IN_STATE};
use self::sysctls::Sysctls;
use crate::node::{Node, Origin};
use crate::storage::mirror;
use crate::task::{self, lock};
use crate::{devices, firewall, storage, timezone};

/// How long a config that names a MAC address waits for that port's driver.
const PORT_TIME: Duration = Duration::from_secs(30);
const SAVE_AGAIN_AFTER: Duration = Duration::from_secs(60);

static LEDGER: LazyLock<watch::Sender<Ledger>> = LazyLock::new(watch::Sender::default);
/// Held while the ledger changes, so that a trial cannot end while it is being saved.
static COPIES: tokio::sync::Mutex<Copies> = tokio::sync::Mutex::const_new(Copies::new());
/// See [`esp::Found::spent_bootstrap`].
static SPENT_BOOTSTRAP: Mutex<Option<u64>> = Mutex::new(None);
static AWAITS_STATE: AtomicBool = AtomicBool::new(false);
static SYSCTLS: Mutex<Sysctls> = Mutex::new(Sysctls::new());
/// By what they are about.
static WARNINGS: Mutex<BTreeMap<&str, Vec<String>>> = Mutex::new(BTreeMap::new());

/// The signed config that the node keeps, if it has any but the image's own. Never one on trial.
pub fn envelope() -> Option<Envelope> {
    LEDGER.borrow().kept().map(|kept| Envelope::clone(&kept.envelope))
}

/// Whether the copy in /var has yet to be read. It may be the only one that names a service's disks.
pub fn may_be_outdated() -> bool {
    AWAITS_STATE.load(Ordering::Relaxed)
}

/// Whether the owner has asked that files which a data disk would hide be moved onto it.
pub fn moves_files() -> bool {
    LEDGER.borrow().in_force().is_some_and(|config| config.intent.move_files)
}

/// Awaited before any task starts. `node.config` begins as the default from the image.
pub async fn load(node: &Arc<Node>) -> Result<()> {
    AWAITS_STATE.store(true, Ordering::Relaxed);
    let mut copies = COPIES.lock().await;
    let mut search = Search { node, ports_by: Instant::now() + PORT_TIME };
    match &node.origin {
        Origin::Disk { disk, .. } | Origin::Medium { disk } => {
            let device = Path::new("/dev").join(disk);
            match task::blocking("reading the ESP", DISK_TIME, move || esp::read(&device)).await {
                Ok(esp::Found { given, copies: [first, second], spent_bootstrap }) => {
                    *lock(&SPENT_BOOTSTRAP) = spent_bootstrap;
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
    if LEDGER.borrow().kept().is_none() {
        nocloud::wait_for_drives(node).await;
    }
    for found in nocloud::user_data(node, nocloud::AT_BOOT).await {
        search.consider(ConfigSource::Nocloud, found).await;
    }
    publish(node).await;
    Ok(())
}

pub async fn run(node: Arc<Node>) -> Result<()> {
    tokio::try_join!(
        end_trials(&node),
        follow_devices(&node),
        follow_service_settings(&node),
        read_late_volumes(&node),
        keep_copies(&node)
    )
    .map(drop)
}

/// A NoCloud volume on a drive that was slow to appear, or to answer.
async fn read_late_volumes(node: &Node) -> Result<()> {
    devices::settled(Duration::from_secs(3), PORT_TIME).await;
    for found in nocloud::user_data(node, DISK_TIME).await {
        let _copies = COPIES.lock().await;
        Search { node, ports_by: Instant::now() }.consider(ConfigSource::Nocloud, found).await;
        publish(node).await;
    }
    Ok(())
}

/// At shutdown: lets a stalled write end, and then replaces what it stored with the kept config.
pub async fn close(node: Arc<Node>) {
    let mut copies = COPIES.lock().await;
    if copies.any_is_doubtful() {
        copies::writes_ended().await;
        let kept = LEDGER.borrow().kept().cloned();
        let faults = copies.save(&node, kept.as_ref()).await;
        warn(&node, "copies", faults);
    }
}

pub async fn handle(node: &Arc<Node>, request: ConfigRequest) -> Result<serde_json::Value> {
    let mut copies = COPIES.lock().await;
    match request {
        ConfigRequest::Try(envelope) => {
            begin_trial(node, &envelope).await.context("the config is refused")?;
            Ok(serde_json::Value::Null)
        }
        ConfigRequest::Assess(envelope) => {
            let (_, impact) = assess(node, &envelope).await.context("the config is refused")?;
            Ok(serde_json::to_value(impact)?)
        }
        ConfigRequest::SpendBootstrap => {
            let serial = node.status.borrow().config.serial;
            let is_new = *lock(&SPENT_BOOTSTRAP) < Some(serial);
            if let (Origin::Disk { disk, .. }, true) = (&node.origin, is_new) {
                let disk = disk.clone();
                task::blocking("writing to the ESP", DISK_TIME, move || {
                    mirror::write_esps(&disk, |partition| esp::spend_bootstrap(partition, serial))
                })
                .await?;
                *lock(&SPENT_BOOTSTRAP) = Some(serial);
                publish(node).await;
            }
            Ok(serde_json::Value::Null)
        }
        ConfigRequest::Confirm { serial } => {
            let unsaved = LEDGER.borrow().to_confirm(serial)?;
            if let Some(trial) = unsaved {
                firewall::check_loaded(node)?;
                // Whatever is there, the owner has now said what is to replace it.
                copies.state = copies.state.filter(|saved| *saved < serial);
                let faults = copies.save(node, Some(&trial)).await;
                let is_saved = copies.state == Some(serial) || copies.on_esp() == Some(serial);
                ensure!(is_saved, "the config cannot be saved, and will be undone: {}", faults.join("; "));
                warn(node, "copies", faults);
                LEDGER.send_modify(|ledger| ledger.keep(trial));
                log::info!("node config {serial} is confirmed");
                publish(node).await;
            }
            Ok(serde_json::to_value(&node.status.borrow().config)?)
        }
        ConfigRequest::EraseTicket => {
            copies.has_joined = true;
            if let Origin::Disk { disk, .. } = &node.origin {
                let disk = disk.clone();
                let erase = move || mirror::write_esps(&disk, erase_tickets);
                if task::blocking("erasing it", DISK_TIME, erase).await? {
                    log::info!("erased the used ticket on the ESP");
                }
            }
            Ok(serde_json::Value::Null)
        }
    }
}

async fn assess(node: &Node, envelope: &Envelope) -> Result<(Accepted, Impact)> {
    let offered =
        ledger::judge(&envelope.to_bytes(), ConfigSource::Api, &node.image, &sources::machine_names())?;
    offered.config.check(&node.image.roles.keys().map(String::as_str).collect::<Vec<_>>())?;
    services_of(&node.image.roles, &offered.config.roles)?;
    offered.config.check_layers(&node.image.layers)?;
    firewall::check(node, &offered.config).await?;
    check_service_settings(node, &offered.config).await?;
    let covering = storage::covering(node, &offered.config.disks).await?;
    let old = LEDGER.borrow().lost().map_or_else(|| node.config.borrow().clone(), |lost| lost.config.clone());
    let impact = impact::assess(&Change::Config(impact::Config {
        old: &old,
        new: &offered.config,
        intent: offered.intent,
        unknown_keys: &offered.unknown_keys(),
        covering: &covering,
        is_member: node.status.borrow().update.in_cluster,
    }));
    Ok((offered, impact))
}

/// Whether this version of the image has the services and the time zone that the config names.
async fn check_service_settings(node: &Node, config: &NodeConfig) -> Result<()> {
    let services = node.image.roles.values().flat_map(|role| role.services.keys()).map(String::as_str);
    config.check_services(&services.collect::<Vec<_>>())?;
    timezone::load(config).await.map(drop)
}

async fn follow_service_settings(node: &Node) -> Result<()> {
    let mut configs = node.config.subscribe();
    loop {
        let config = configs.borrow_and_update().clone();
        let fault = check_service_settings(node, &config).await.err();
        warn(node, "services", fault.map(|error| format!("{error:#}")).into_iter().collect());
        configs.changed().await?;
    }
}

async fn begin_trial(node: &Node, envelope: &Envelope) -> Result<()> {
    let (offered, impact) = assess(node, envelope).await?;
    impact.check()?;
    let mut ledger = LEDGER.borrow().clone();
    ledger.begin_trial(offered, Instant::now())?;
    LEDGER.send_replace(ledger);
    warn(node, "trial", Vec::new());
    publish(node).await;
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
            Ok(bytes) => {
                let judged = self.judge(source, &bytes).await;
                if let (Err(refusal), ConfigSource::Saved) = (&judged, source)
                    && let Ok(SignedConfig { serial, config, .. }) =
                        Envelope::parse(&bytes).and_then(|it| it.claimed())
                {
                    LEDGER.send_modify(|ledger| {
                        ledger.lose(Lost { serial, config: config.into(), why: refusal.to_string() })
                    });
                }
                judged.map_err(Into::into)
            }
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

/// For the firewall, whose state decides how much of the config the node may follow.
pub async fn publish_again(node: &Node) {
    let _copies = COPIES.lock().await;
    publish(node).await;
}

/// Makes the node follow the ledger, the firewall first. The caller holds [`COPIES`].
async fn publish(node: &Node) {
    let (in_force, on_trial, lost) = {
        let ledger = LEDGER.borrow();
        (ledger.in_force().cloned(), ledger.deadline().is_some(), ledger.lost().cloned())
    };
    let unknown = in_force.iter().flat_map(Accepted::unknown_keys);
    warn(
        node,
        "keys",
        unknown.map(|key| format!("{key} is not in effect: this version does not know that key")).collect(),
    );
    let (mut config, serial, source) = match in_force {
        Some(Accepted { config, serial, source, .. }) => (config, serial, source),
        None => (Arc::new(node.image.node.clone()), 0, ConfigSource::Image),
    };
    let is_unprotected = firewall::enforce(node, &config).await == FirewallState::Failed;
    if is_unprotected {
        config = Arc::new(NodeConfig { metrics: None, ..NodeConfig::clone(&config) });
    }
    if let Origin::Network(session) = &node.origin
        && let Some(network) = session.needed_network()
    {
        config = Arc::new(NodeConfig { network: network.clone(), ..NodeConfig::clone(&config) });
    }
    if node.status.borrow().config.serial != serial {
        log::info!("using node config {serial} from {source}{}", if on_trial { ", on trial" } else { "" });
    }
    node.update(|status| {
        (status.config.source, status.config.serial, status.config.on_trial) = (source, serial, on_trial);
        status.config.held = lost.is_some() || is_unprotected;
        status.config.needs_layers = LEDGER.borrow().needs_layers();
        status.config.bootstrap_spent = *lock(&SPENT_BOOTSTRAP) >= Some(serial);
    });
    if let Some(Lost { why, .. }) = lost {
        // Just enough of the older config to be reached by.
        let rest = NodeConfig::clone(&config);
        config = Arc::new(NodeConfig {
            roles: Vec::new(),
            disks: Vec::new(),
            cluster: Default::default(),
            ..rest
        });
        node.fail(
            "config",
            &format!(
                "no service starts, as the node cannot use its saved config: {why}; apply one that it can"
            ),
        );
    } else if let Err(error) = services_of(&node.image.roles, &config.roles) {
        // After an update the image may lack a role. The rest of the config still holds, the network above all.
        node.fail("config", &format!("{}; apply a config that fits it", error.problem));
    } else if let Err(error) = config.check_layers(&node.image.layers) {
        node.fail("config", &error.to_string());
    } else {
        node.recover("config");
    }
    node.config.send_if_modified(|current: &mut Arc<NodeConfig>| {
        let differs = *current != config;
        *current = config;
        differs
    });
    set_sysctls(node).await;
    firewall::tidy(node).await;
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
        let trial = LEDGER.borrow().in_force().map(|config| config.intent).unwrap_or_default().trial();
        if LEDGER.send_if_modified(|ledger| ledger.expire(Instant::now())) {
            warn(
                node,
                "trial",
                vec![format!("an applied config was not confirmed within {trial}, and was undone")],
            );
            publish(node).await;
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
    let (config, status) = (node.config.subscribe(), node.status.subscribe());
    let set = move || {
        // Read under the lock, so that an older config's values never land last.
        let mut sysctls = lock(&SYSCTLS);
        let config = config.borrow().clone();
        let state = status.borrow().firewall.state;
        Ok(sysctls.reconcile(Path::new("/proc/sys"), &ashlar_formats::firewall::sysctls(&config, state)))
    };
    let problems = task::blocking("setting sysctls", DISK_TIME, set).await;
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
        publish(node).await;
        AWAITS_STATE.store(false, Ordering::Relaxed);
        // Wakes the services, even if nothing has changed.
        node.status.send_modify(|_| ());
    }
    let mut ledger = LEDGER.subscribe();
    loop {
        let mut copies = COPIES.lock().await;
        let kept = ledger.borrow_and_update().kept().cloned();
        let faults = copies.save(node, kept.as_ref()).await;
        drop(copies);
        let failed = !faults.is_empty();
        warn(node, "copies", faults);
        tokio::select! {
            changed = ledger.changed() => changed?,
            () = copies::late_write_ended() => {}
            () = sleep(SAVE_AGAIN_AFTER), if failed => {}
        }
    }
}
