//! Starts a service's processes: in its cgroup, as its user, with its environment and nothing of init's.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow};
use ashlar_formats::service::{ServiceSpec, capability_mask};
use ashlar_formats::status::Exit;
use rustix::process::{Gid, Pid, Resource, Rlimit, Signal, Uid, kill_process_group, setrlimit, setsid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use tokio::net::unix::pipe;

use super::account::Account;
use super::cgroup::Cgroup;
use crate::process::{Child, PATH};

/// Services inherit init's limit on open files.
pub fn raise_limits() {
    let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(65_536), maximum: Some(524_288) });
}

pub struct Sandbox {
    pub cgroup: Cgroup,
    env: BTreeMap<String, String>,
    account: Option<Account>,
    /// The user to become and the capabilities to keep. None stays root.
    drop_to: Option<(u32, CapabilitySet)>,
}

impl Sandbox {
    pub fn new(name: &str, spec: &ServiceSpec, account: Option<Account>) -> Result<Self> {
        let mut env = BTreeMap::from([("PATH".to_owned(), PATH.to_owned())]);
        if let Some(account) = &account {
            env.extend(
                ["HOME", "STATE_DIRECTORY"].map(|key| (key.into(), account.folder.display().to_string())),
            );
            env.insert("USER".into(), if spec.privileged { "root" } else { name }.into());
        }
        env.extend(spec.env.clone());
        let mask =
            capability_mask(&spec.capabilities).map_err(|name| anyhow!("{name:?} is not a capability"))?;
        let user = account.as_ref().filter(|_| !spec.privileged);
        let drop_to = user.map(|account| (account.id, CapabilitySet::from_bits_retain(mask)));
        Ok(Self { cgroup: Cgroup::create(name, spec)?, env, account, drop_to })
    }

    /// Starts the service itself. Its stdout and stderr share a pipe, which keeps their lines in order.
    pub fn start(&self, words: &[String]) -> Result<(Child, pipe::Receiver)> {
        let (output, input) = std::io::pipe()?;
        if let Some((id, _)) = self.drop_to {
            // Else it could not open /dev/stdout, as many programs do for their log.
            std::os::unix::fs::fchown(&input, Some(id), Some(id))?;
        }
        let (child, _) = Child::spawn(self.command(words)?.stdout(input.try_clone()?).stderr(input))?;
        Ok((child, pipe::Receiver::from_owned_fd(output.into())?))
    }

    /// Runs a health check. If this is given up, the check and its children are killed.
    pub async fn run(&self, words: &[String]) -> Result<Exit> {
        struct Unfinished(Option<Pid>);
        impl Drop for Unfinished {
            fn drop(&mut self) {
                let _ = self.0.map(|group| kill_process_group(group, Signal::KILL));
            }
        }
        let (child, _) = Child::spawn(self.command(words)?.stdout(Stdio::null()).stderr(Stdio::null()))?;
        let mut group = Unfinished(Pid::from_raw(child.pid.cast_signed()));
        let exit = child.ended().await;
        group.0 = None;
        Ok(exit)
    }

    fn command(&self, words: &[String]) -> Result<Command> {
        let (program, arguments) = words.split_first().context("the command is empty")?;
        let mut command = Command::new(program);
        let folder = self.account.as_ref().map_or(Path::new("/"), |account| &account.folder);
        command.args(arguments).env_clear().envs(&self.env).current_dir(folder).stdin(Stdio::null());
        let (entrance, drop_to) = (self.cgroup.entrance()?, self.drop_to);
        let enter = move || {
            rustix::io::write(&entrance, b"0")?;
            setsid()?;
            Ok(drop_to.map_or(Ok(()), |(id, keep)| become_user(id, keep))?)
        };
        #[allow(unsafe_code)]
        // SAFETY: between fork and exec, `enter` only makes system calls. It takes no lock and allocates nothing.
        unsafe {
            command.pre_exec(enter);
        }
        Ok(command)
    }
}

/// The kernel keeps credentials by thread, and a child has only the one.
fn become_user(id: u32, keep: CapabilitySet) -> rustix::io::Result<()> {
    let (user, group) = (Uid::from_raw(id), Gid::from_raw(id));
    thread::set_keep_capabilities(true)?;
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(group, group, group)?;
    thread::set_thread_res_uid(user, user, user)?;
    thread::set_capabilities(None, CapabilitySets { effective: keep, permitted: keep, inheritable: keep })?;
    // Only ambient capabilities survive the exec of an ordinary file.
    keep.iter().try_for_each(|capability| thread::configure_capability_in_ambient_set(capability, true))
}
