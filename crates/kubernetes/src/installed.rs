//! Kubernetes's part in the role reconciler: writes its services' files, and judges settings that are on trial.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::Result;
use ashlar_api::v1::{SavedMembership, Verdict};
use ashlar_cluster::agent::Agent;
use ashlar_daemon::Host;
use ashlar_daemon::task::blocking;
use ashlar_formats::kubernetes::SERVICES;
use ashlar_formats::node_config::NodeConfig;
use ashlar_formats::service::Role;
use ashlar_formats::status::{ServiceStatus, Status};
use ashlar_formats::storage::VolumeState;
use ed25519_dalek::SigningKey;

use crate::programs::{self, FOLDERS, Own, Programs};
use crate::{COMMAND_LIMIT, network, replace, tunnel_key};

const FAILURES_TO_UNDO: u32 = 3;
const CAUSE_LENGTH: usize = 1000;

/// Makes the services' folders hold the files of `programs`. `before` is what they hold, if that is known.
fn install(folders: &Path, before: Option<&Programs>, programs: &Programs) -> io::Result<()> {
    for name in SERVICES {
        let folder = folders.join(name);
        let held = before.map(|before| before.get(name).map(|program| &program.files));
        match programs.get(name) {
            Some(program) => {
                fs::create_dir_all(folders)?;
                DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
                for (file, text) in &program.files {
                    if held.flatten().and_then(|held| held.get(file)) != Some(text) {
                        replace(&folder.join(file), text)?;
                    }
                }
            }
            None if held == Some(None) => {}
            None => {
                let files = fs::read_dir(&folder).into_iter().flatten().flatten().map(|entry| entry.path());
                files.filter(|path| !path.is_dir()).try_for_each(fs::remove_file)?;
            }
        }
    }
    Ok(())
}

/// The services that settings on trial have restarted.
struct Trial {
    number: u64,
    restarted: Vec<&'static str>,
    /// Their processes at the last look, if all were healthy then.
    healthy: Option<Vec<Option<u32>>>,
}

impl Trial {
    /// None unless `saved` has a trial.
    fn of(saved: &SavedMembership, own: &Own, tried: &Programs) -> Result<Option<Self>> {
        let mut settled = saved.clone();
        let Some(assignment) = &mut settled.assignment else { return Ok(None) };
        let Some(trial) = assignment.trial.take() else { return Ok(None) };
        assignment.settings.get_or_insert_default().values = trial.values;
        let settled = programs::programs(&settled, own)?;
        let is_new = |name: &&str| settled.get(name).is_none_or(|old| old.spec != tried[name].spec);
        Ok(Some(Self {
            number: trial.number,
            restarted: tried.keys().copied().filter(is_new).collect(),
            healthy: None,
        }))
    }

    /// They pass when the same processes are healthy at two looks in a row. None while it is too early to say.
    fn judge(&mut self, services: &BTreeMap<String, ServiceStatus>) -> Option<Verdict> {
        let all = self
            .restarted
            .iter()
            .map(|name| Some((*name, services.get(*name)?)))
            .collect::<Option<Vec<_>>>()?;
        if let Some((name, failed)) = all.iter().find(|(_, service)| service.failures >= FAILURES_TO_UNDO) {
            let said = failed.last_output.last().or(failed.last_failure.as_ref()).map_or("", String::as_str);
            let failure =
                format!("{name} does not start: {}", &said[..said.floor_char_boundary(CAUSE_LENGTH)]);
            return Some(Verdict { trial: self.number, failure });
        }
        let is_healthy = all.iter().all(|(_, service)| service.state.is_healthy());
        let now = is_healthy.then(|| all.iter().map(|(_, service)| service.pid).collect());
        let has_lasted = std::mem::replace(&mut self.healthy, now) == self.healthy;
        (is_healthy && has_lasted).then(|| Verdict { trial: self.number, failure: String::new() })
    }
}

#[derive(Default)]
pub struct Installed {
    programs: Option<Programs>,
    trial: Option<Trial>,
}

impl Installed {
    /// Writes the files of the node's Kubernetes roles, defines those that can run, and names those that cannot.
    pub async fn define(
        &mut self,
        (host, status): (&Host, &Status),
        (agent, saved, key): (&Agent, &SavedMembership, &SigningKey),
        defined: &mut BTreeMap<String, Role>,
    ) -> Result<Vec<&'static str>> {
        let (report, config) = (agent.report.borrow().clone(), agent.config.borrow().clone());
        let links = status.network.links.iter();
        let mounted = status.storage.disks.iter().filter(|(_, disk)| disk.state == VolumeState::Mounted);
        let machine = rustix::system::sysinfo();
        let own = Own {
            id: &agent.id,
            address: &report.address,
            tunnel_key: tunnel_key(key).to_scalar_bytes(),
            is_router: network::is_router(&config),
            has_gvisor: report.has_gvisor,
            memory: machine.totalram * u64::from(machine.mem_unit),
            links: links
                .flat_map(|link| link.addresses.iter().map(|net| (link.name.clone(), *net)))
                .collect(),
            disks: mounted.map(|(name, disk)| (name.clone(), disk.mount.clone())).collect(),
            sysctls: config.sysctls.into_keys().collect(),
        };
        let programs = programs::programs(saved, &own)?;
        if self.programs.as_ref() != Some(&programs) {
            let (folders, before, after) = (host.path(FOLDERS), self.programs.take(), programs.clone());
            let write = move || install(&folders, before.as_ref(), &after).map(|()| after);
            // A full disk must not stop what runs. This is tried again with the next check.
            match blocking(COMMAND_LIMIT, write).await {
                Ok(written) => self.programs = Some(written),
                Err(error) => log::error!("cannot write Kubernetes's files: {error:#}"),
            }
        }
        let known = self.trial.take();
        self.trial = Trial::of(saved, &own, &programs)?.map(|trial| {
            known.filter(|it| (it.number, &it.restarted) == (trial.number, &trial.restarted)).unwrap_or(trial)
        });
        let mut waiting = Vec::new();
        for (name, role) in programs::roles(&programs) {
            match role {
                Some(role) => defined.entry(name.into()).or_default().services.extend(role.services),
                None => waiting.push(name),
            }
        }
        Ok(waiting)
    }

    /// How the settings on trial have fared, if that is known. `status` is from well after they were declared.
    pub fn verdict(&mut self, status: &Status) -> Option<Verdict> {
        self.trial.as_mut().filter(|_| self.programs.is_some())?.judge(&status.services)
    }

    /// Takes the pod network out of the kernel, if the node has none now.
    pub async fn tidy(&self, config: &NodeConfig) {
        if let Some(programs) =
            self.programs.as_ref().filter(|programs| !programs.contains_key("kube-network"))
            && let Err(error) =
                network::remove(programs.contains_key("kube-proxy"), network::is_router(config)).await
        {
            log::warn!("cannot remove the pod network: {error:#}");
        }
    }
}

#[test]
fn settings_pass_once_their_programs_stay_healthy_and_fail_when_one_keeps_exiting() {
    use ashlar_formats::status::ServiceState::{Healthy, Restarting, Starting};

    let mut trial = Trial { number: 4, restarted: vec!["kubelet"], healthy: None };
    let mut look = |state, pid, failures| {
        let last_output = vec!["unknown flag".into()];
        let status =
            ServiceStatus { state, pid: Some(pid), failures, last_output, ..ServiceStatus::default() };
        trial.judge(&[("kubelet".into(), status)].into()).map(|verdict| verdict.failure)
    };
    assert_eq!(
        [look(Starting, 1, 0), look(Starting, 1, 0), look(Healthy, 1, 0), look(Healthy, 2, 1)],
        [None, None, None, None]
    );
    assert_eq!(look(Healthy, 2, 1).unwrap(), "");
    assert_eq!(look(Restarting, 2, 3).unwrap(), "kubelet does not start: unknown flag");
}
