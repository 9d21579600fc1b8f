//! Init's program as the launcher: confines its own process as a plan says, and becomes the plan's command,
//! or the holder of a sandbox.
//!
//! It has one thread and no one waits for it, so it may block on a disk for as long as that takes.

mod container;
mod filter;
mod sandbox;
mod timers;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use ashlar_formats::launch::{Plan, User};
use nix::sched::{CloneFlags, unshare};
use rustix::process::{Gid, Uid, chdir, chroot, ioctl_tiocsctty, setsid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

/// As a shell has them.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Returns only if the command could not be started.
pub fn run(plan: &Path) -> ExitCode {
    let (code, cause) = match prepare(plan) {
        Err(error) => (CANNOT_RUN, format!("{error:#}")),
        Ok((mut command, toolbox)) => {
            let error = command.exec();
            if let Some(toolbox) = toolbox.filter(|_| error.kind() == ErrorKind::NotFound) {
                let mut stand_in = Command::new(format!("/proc/self/fd/{}", toolbox.as_raw_fd()));
                stand_in.arg0(command.get_program()).args(command.get_args()).env_clear();
                let _ =
                    stand_in.envs(command.get_envs().filter_map(|(key, value)| Some((key, value?)))).exec();
            }
            let cause = format!("cannot run {}: {error}", command.get_program().display());
            match error.kind() {
                ErrorKind::NotFound => (
                    NOT_FOUND,
                    format!("{cause}; it, or the loader that it names, is not in the image or a share"),
                ),
                _ => (CANNOT_RUN, cause),
            }
        }
    };
    eprintln!("{cause}");
    code.into()
}

/// Also gives the plan's toolbox, which is opened while it can still be reached.
fn prepare(file: &Path) -> Result<(Command, Option<File>)> {
    // Serde's own message could quote a secret.
    let plan: Plan =
        serde_json::from_slice(&fs::read(file)?).ok().context("the launcher's plan is damaged")?;
    setsid()?;
    if plan.terminal {
        ioctl_tiocsctty(std::io::stdin())?;
    }
    let toolbox = plan.toolbox.as_ref().map(File::open).transpose().context("cannot open its tools")?;
    if let Some(cgroup) = &plan.cgroup {
        fs::write(cgroup.join("cgroup.procs"), "0")
            .with_context(|| format!("cannot join {}", cgroup.display()))?;
    }
    if plan.cgroup.as_ref().is_some_and(|cgroup| cgroup.starts_with(ashlar_formats::control::SERVICE_CGROUPS))
    {
        timers::relax_if_emulated();
    }
    // Even 0, or it would keep that of the role manager that started it. A user namespace may refuse.
    let _ = fs::write("/proc/self/oom_score_adj", plan.oom_score_adjust.to_string());
    if let Some(view) = &plan.sandbox {
        match sandbox::hold(view, &plan)? {}
    }
    if let Some(id) = plan.login_id {
        // The kernel's report of a refused call then names the service. A kernel without auditing makes none.
        let _ = fs::write("/proc/self/loginuid", id.to_string());
    }
    if let Some(holder) = plan.enter {
        sandbox::enter(holder).context("cannot enter its sandbox")?;
    } else if !plan.private_mounts.is_empty() {
        // Every other mount stays shared, so disks still come and go for this process.
        unshare(CloneFlags::CLONE_NEWNS).context("cannot make a mount namespace")?;
        sandbox::bind_private(&plan.private_mounts)?;
    }
    if let Some(root) = &plan.root {
        chroot(root).with_context(|| format!("cannot make {} its root", root.display()))?;
    }
    let folder = plan.folder.as_deref().unwrap_or(Path::new("/"));
    chdir(folder).with_context(|| format!("cannot enter {}", folder.display()))?;
    if let Some(calls) = &plan.refused_calls {
        // While it is still root. Otherwise the kernel would demand no_new_privs, which voids file capabilities.
        filter::install(calls).context("cannot filter its system calls")?;
    }
    plan.user.as_ref().map_or(Ok(()), become_user).context("cannot become its user")?;

    let mut arguments = plan.command.iter().map(|word| OsStr::from_bytes(word));
    let mut command = Command::new(arguments.next().context("the command is empty")?);
    command.args(arguments).env_clear().envs(&plan.env);
    Ok((command, toolbox))
}

/// The kernel keeps credentials by thread, and there is only the one.
fn become_user(user: &User) -> rustix::io::Result<()> {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    if user.bounding != u64::MAX {
        for bit in (0..u64::BITS).map(|number| 1 << number).filter(|bit| user.bounding & bit == 0) {
            match thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(bit)) {
                // Past the kernel's last.
                Err(rustix::io::Errno::INVAL) => break,
                dropped => dropped?,
            }
        }
    }
    thread::set_keep_capabilities(true)?;
    thread::set_thread_groups(&user.groups.iter().map(|id| Gid::from_raw(*id)).collect::<Vec<_>>())?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    if uid.is_root() {
        // The exec gives it the bounding set.
        return Ok(());
    }
    let keep = CapabilitySet::from_bits_retain(user.capabilities);
    thread::set_capabilities(None, CapabilitySets { effective: keep, permitted: keep, inheritable: keep })?;
    // Only ambient capabilities survive the exec of an ordinary file.
    keep.iter().try_for_each(|capability| thread::configure_capability_in_ambient_set(capability, true))
}
