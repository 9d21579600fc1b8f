//! Lets containerd's shim for runc drive runsc, whose own shim Debian does not ship.
//!
//! That shim learns that a container has ended by reaping the process in its PID file. Under gVisor a pod's containers
//! all live in one sandbox, so each gets a waiter as that process: it holds the container's streams, starts it when
//! told to, and exits as it did. Everything else goes to runsc as it is.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::client::text;

/// What this program is called when it is to do this.
pub const NAME: &str = "ashlar-runsc";
const RUNSC: &str = "/usr/bin/runsc";
/// Has a socket for each waiter whose container has not started.
const WAITERS: &str = "/run/containerd/gvisor-waiters";
const WAIT: &str = "be-waiter";
const START: u8 = b's';
const GIVE_UP: u8 = b'q';
/// Runc's words, which the shim looks for.
const NOT_RUNNING: &str = "container not running";
const KILLED: i32 = 137;
const START_LIMIT: Duration = Duration::from_secs(120);

/// Runc's command line: options, each with a value, then a verb and its arguments.
struct Line<'a> {
    options: &'a [String],
    verb: &'a str,
    rest: &'a [String],
}

impl<'a> Line<'a> {
    fn of(arguments: &'a [String]) -> Option<Self> {
        let count = arguments.iter().step_by(2).position(|word| !word.starts_with('-'))? * 2;
        Some(Self { options: &arguments[..count], verb: &arguments[count], rest: &arguments[count + 1..] })
    }

    fn value(&self, flag: &str) -> Option<&'a str> {
        self.rest.iter().skip_while(|word| *word != flag).nth(1).map(String::as_str)
    }

    /// The container's.
    fn id(&self) -> &'a str {
        self.rest.iter().rev().nth(usize::from(self.verb == "kill")).map_or("", String::as_str)
    }

    fn socket(&self) -> PathBuf {
        Path::new(WAITERS).join(self.id())
    }

    fn runsc(&self, verb: &str) -> Command {
        let mut command = Command::new(RUNSC);
        command.args(self.options).arg(verb);
        command
    }

    /// Null if there is no such container.
    fn state(&self) -> Result<Value> {
        Ok(serde_json::from_slice(&self.runsc("state").arg(self.id()).output()?.stdout).unwrap_or_default())
    }

    fn is_in_sandbox(&self) -> Option<bool> {
        let config = fs::read(Path::new(self.value("--bundle")?).join("config.json")).ok()?;
        let config: Value = serde_json::from_slice(&config).ok()?;
        Some(text(&config, "/annotations/io.kubernetes.cri.container-type") == "container")
    }
}

fn create(line: &Line) -> Result<i32> {
    let created = line.runsc("create").args(line.rest).status()?;
    if !created.success() {
        return Ok(created.code().unwrap_or(KILLED));
    }
    fs::create_dir_all(WAITERS)?;
    let mut waiter = Command::new(env::current_exe()?);
    waiter.arg0(NAME).args(line.options).args([WAIT, line.id()]);
    // With a terminal, the shim waits for this command's own streams to close.
    if line.value("--console-socket").is_some() {
        waiter.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    }
    let (pid, deadline) = (waiter.spawn()?.id(), Instant::now() + START_LIMIT);
    while !line.socket().exists() {
        ensure!(Instant::now() < deadline, "the container's waiter did not start");
        thread::sleep(Duration::from_millis(10));
    }
    fs::write(line.value("--pid-file").context("no --pid-file")?, pid.to_string())?;
    Ok(0)
}

fn be_waiter(line: &Line) -> Result<i32> {
    let (mut shim, _) = UnixListener::bind(line.socket())?.accept()?;
    fs::remove_file(line.socket())?;
    let mut order = [0];
    shim.read_exact(&mut order)?;
    if order != [START] || !line.runsc("start").arg(line.id()).status()?.success() {
        return Ok(KILLED);
    }
    shim.write_all(&order)?;
    let ended = line.runsc("wait").arg(line.id()).output()?;
    let ended: Value = serde_json::from_slice(&ended.stdout).unwrap_or_default();
    Ok(ended["exitStatus"].as_i64().and_then(|code| code.try_into().ok()).unwrap_or(KILLED))
}

/// Whether the waiter has started its container.
fn order(line: &Line, order: u8) -> Result<bool> {
    let mut waiter = UnixStream::connect(line.socket())?;
    waiter.set_read_timeout(Some(START_LIMIT))?;
    waiter.write_all(&[order])?;
    Ok(waiter.read(&mut [0])? == 1)
}

/// Runsc takes a pod's addresses for its own network stack, and makes sure that they are not the node's by looking
/// for a sysctl that Linux 6.12 has in every namespace. So this makes sure of it, and hides the sysctls.
fn vouch_for_network(line: &Line) -> Result<()> {
    let state = line.state()?;
    let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/net"));
    ensure!(
        namespace(&state["pid"].to_string())? != namespace("self")?,
        "a pod in gVisor cannot have hostNetwork"
    );
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    Ok(mount("none", "/proc/sys/net", "tmpfs", MountFlags::RDONLY, None)?)
}

/// Gives the exit code.
pub fn run(arguments: &[String]) -> Result<i32> {
    let line = Line::of(arguments).context("only containerd starts this program")?;
    match line.verb {
        WAIT => return be_waiter(&line),
        "create" if line.is_in_sandbox() == Some(true) => return create(&line),
        "start" if line.socket().exists() => return Ok(i32::from(!order(&line, START)?)),
        "start" => vouch_for_network(&line)?,
        "kill" if line.socket().exists() => return order(&line, GIVE_UP).map(|_| 0),
        // Runsc signals only what runs. A sandbox that failed to start would stay for ever.
        "kill" => match line.state()? {
            state if state["status"] == "created" => {
                let pid = state["pid"].as_i64().and_then(|pid| Pid::from_raw(pid.max(0).try_into().ok()?));
                kill_process(pid.context(NOT_RUNNING)?, Signal::KILL)?;
                return Ok(0);
            }
            state => ensure!(state["status"] == "running" || state["status"] == "paused", NOT_RUNNING),
        },
        "delete" => drop(order(&line, GIVE_UP)),
        _ => {}
    }
    Err(line.runsc(line.verb).args(line.rest).exec()).context("cannot start runsc")
}
