//! Starts a service's processes: in its cgroup and its sandbox, as its user, with its environment and nothing of init's.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::Stdio;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ashlar_formats::launch::{PATH, Plan, SANDBOX_READY};
use ashlar_formats::service::{CONFIG_FOLDERS, SECRET_FOLDERS, SHARED_FOLDERS, ServiceSpec, capability_mask};
use ashlar_formats::status::Exit;
use ashlar_formats::syscalls;
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process_group, setrlimit};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::time::timeout;

use super::account::Account;
use super::cgroup::Cgroup;
use super::inputs::Inputs;
use super::output::last_line;
use super::scratch::Scratch;
use super::view;
use crate::process::Child;
use crate::{devices, task};

/// A container's holder may have volumes to fill.
const BUILD_LIMIT: Duration = Duration::from_secs(600);

/// By service. A plan goes with its sandbox.
static PLANS: Mutex<BTreeMap<String, Weak<Plan>>> = Mutex::new(BTreeMap::new());

/// How to start another process in a running service's sandbox.
pub fn plan_of(service: &str) -> Result<Plan> {
    let plan = task::lock(&PLANS).get(service).and_then(Weak::upgrade);
    plan.map(Arc::unwrap_or_clone)
        .with_context(|| format!("no service {service:?} is running; see `ashlar node status`"))
}

/// Services inherit init's limit on open files.
pub fn raise_limits() {
    let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(65_536), maximum: Some(524_288) });
}

/// What one run of a service and its checks have in common.
pub struct Sandbox {
    pub cgroup: Cgroup,
    pub scratch: Option<Scratch>,
    /// Keeps the namespaces of an isolated service open.
    holder: Option<Child>,
    /// Without a command.
    plan: Arc<Plan>,
}

fn environment(
    name: &str,
    spec: &ServiceSpec,
    account: Option<&Account>,
    inputs: &Inputs,
) -> BTreeMap<String, String> {
    let mut env = BTreeMap::from([("PATH".to_owned(), PATH.to_owned())]);
    if let Some(account) = account.filter(|_| spec.container.is_none()) {
        env.extend(["HOME", "STATE_DIRECTORY"].map(|key| (key.into(), account.folder.display().to_string())));
        env.insert("USER".into(), account.user.clone());
    }
    if !spec.secrets.is_empty() {
        env.insert("CREDENTIALS_DIRECTORY".into(), format!("{SECRET_FOLDERS}/{name}"));
    }
    if !inputs.settings.files.is_empty() {
        env.insert("CONFIGURATION_DIRECTORY".into(), format!("{CONFIG_FOLDERS}/{name}"));
    }
    env.extend(inputs.timezone.clone().map(|zone| ("TZ".into(), zone)));
    env.extend(spec.env.clone());
    env.extend(inputs.settings.env.clone());
    env
}

/// Each is open to whoever can reach it. Outside the sandboxes that name it, only root can.
async fn make_shared_folders(names: Vec<String>) -> Result<()> {
    task::blocking("making its shared folders", BUILD_LIMIT, move || {
        // Made even for a service that names none: one that appeared later would not be hidden from it.
        let made = DirBuilder::new().recursive(true).mode(0o700).create(SHARED_FOLDERS);
        if !names.is_empty() {
            made?;
        }
        for folder in names.iter().map(|name| Path::new(SHARED_FOLDERS).join(name)) {
            fs::create_dir_all(&folder)?;
            if fs::metadata(&folder)?.mode() & 0o777 == 0o755 {
                fs::set_permissions(&folder, PermissionsExt::from_mode(0o777))?;
            }
        }
        Ok(())
    })
    .await
}

async fn start_holder(plan: &Plan) -> Result<Child> {
    let (output, input) = std::io::pipe()?;
    let (holder, _) = Child::spawn(plan, [Stdio::null(), input.try_clone()?.into(), input.into()])?;
    let mut lines = BufReader::new(pipe::Receiver::from_owned_fd(output.into())?).lines();
    let said =
        timeout(BUILD_LIMIT, lines.next_line()).await.context("its sandbox took too long to build")??;
    match said.as_deref() {
        Some(SANDBOX_READY) => Ok(holder),
        Some(cause) => bail!("{cause}"),
        None => bail!("the holder of its sandbox has ended"),
    }
}

impl Sandbox {
    /// Only the role manager has no `account`.
    pub async fn new(
        name: &str,
        spec: &ServiceSpec,
        account: Option<Account>,
        inputs: &Inputs,
    ) -> Result<Self> {
        let capabilities =
            capability_mask(&spec.capabilities).map_err(|name| anyhow!("{name:?} is not a capability"))?;
        let user = account.as_ref().and_then(|account| view::user(spec, account.id, capabilities));
        let (owner, is_container) = (user.as_ref().map_or(0, |user| user.uid), spec.container.is_some());
        if account.is_some() {
            inputs.write_files(name, (!is_container).then_some(owner)).await?;
            make_shared_folders(spec.shared_folders.clone()).await?;
        }
        if is_container {
            devices::load_module("overlay").await?;
        }
        let cgroup = Cgroup::create(name, spec)?;
        // Root sees the machine as it is, unless files left in /tmp could use up its limit.
        let is_private = !spec.privileged || spec.memory.is_some() || is_container;
        let scratch = if is_private { Some(Scratch::new(name).await?) } else { None };
        let mut plan = Plan {
            cgroup: Some(cgroup.folder().into()),
            oom_score_adjust: spec.oom_score_adjust.unwrap_or(0),
            private_mounts: scratch.as_ref().map(Scratch::mounts).unwrap_or_default(),
            ..Plan::default()
        };
        let mut holder = None;
        if let Some(view) = scratch.as_ref().and_then(|it| view::sandbox(name, spec, owner, it.folder())) {
            let started = start_holder(&Plan { sandbox: Some(view), ..plan.clone() }).await?;
            plan.enter = Some(holder.insert(started).pid);
        }
        if user.is_some() {
            plan.refused_calls = syscalls::refused(&spec.syscalls, capabilities);
            plan.login_id = account.as_ref().map(|account| account.id);
        }
        plan.env = environment(name, spec, account.as_ref(), inputs);
        let workdir = spec.container.as_ref().map(|container| container.workdir.clone().into());
        (plan.user, plan.folder) = (user, workdir.or(account.map(|account| account.folder)));
        let plan = Arc::new(plan);
        task::lock(&PLANS).insert(name.into(), Arc::downgrade(&plan));
        Ok(Self { cgroup, scratch, holder, plan })
    }

    /// Starts the service itself. Its stdout and stderr share a pipe, which keeps their lines in order.
    pub fn start(&self, arguments: &[String]) -> Result<(Child, pipe::Receiver)> {
        let (output, input) = std::io::pipe()?;
        // Many programs open /dev/stdout for their log, as whichever user they have become. Only they can reach it.
        rustix::fs::fchmod(&input, 0o666.into())?;
        let child = self.spawn(arguments, [Stdio::null(), input.try_clone()?.into(), input.into()])?;
        Ok((child, pipe::Receiver::from_owned_fd(output.into())?))
    }

    /// Runs a health check, and gives the last line of its stderr too. If this is given up, the check and its
    /// children are killed.
    pub async fn run(&self, arguments: &[String]) -> Result<(Exit, String)> {
        struct Unfinished(Option<Pid>);
        impl Drop for Unfinished {
            fn drop(&mut self) {
                let _ = self.0.map(|group| kill_process_group(group, Signal::KILL));
            }
        }
        let (output, input) = std::io::pipe()?;
        let output = pipe::Receiver::from_owned_fd(output.into())?;
        let child = self.spawn(arguments, [Stdio::null(), Stdio::null(), input.into()])?;
        let mut group = Unfinished(Pid::from_raw(child.pid.cast_signed()));
        let ended = last_line(output, child.ended()).await;
        group.0 = None;
        Ok(ended)
    }

    fn spawn(&self, arguments: &[String], streams: [Stdio; 3]) -> Result<Child> {
        // Its id may be another process's by now.
        ensure!(!self.holder.as_ref().is_some_and(Child::has_ended), "the holder of its sandbox has ended");
        let command = arguments.iter().map(|word| word.clone().into_bytes()).collect();
        Ok(Child::spawn(&Plan { command, ..Plan::clone(&self.plan) }, streams)?.0)
    }
}
