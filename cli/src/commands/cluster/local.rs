//! `ashlar cluster up` and `down`: a cluster of named VMs on a switch of their own, without root.
//!
//! Running `up` again finishes, starts or grows what is there.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use ashlar_api::v1::{NodeEntry, NodeState, Report, Ticket};
use ashlar_client::Cluster;
use ashlar_client::cluster::{is_member, locate};
use ashlar_client::known::Known;
use ashlar_formats::kubernetes;
use ashlar_formats::text::counted;
use ashlar_formats::units::{ByteSize, GIB, Span};
use ashlar_image_builder::manifest::Plan;
use ashlar_vm::console::{self, Event};
use ashlar_vm::store::{self, Stored};
use ashlar_vm::switch::{PORTS, Switch};
use ipnet::Ipv4Net;
use tokio::time::{Instant, sleep};

use super::Context;
use super::enrol::{Draft, make_ticket};
use crate::commands::machines::{Hardware, named};
use crate::commands::node::terminal::{self, note};
use crate::commands::target::Trust;

#[derive(clap::Args)]
pub struct Up {
    /// How many nodes. The first bootstraps the cluster; the others join with no role
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=i64::from(PORTS)))]
    nodes: u8,
    /// Roles for the first node, when it is made. With `--nodes 1`, kubernetes-worker gives a whole Kubernetes
    #[arg(long = "role", value_name = "ROLE", value_delimiter = ',')]
    roles: Vec<String>,
    /// Virtual CPUs of each [default: 2, or 1 if a QEMU before 8.1 emulates them]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=255))]
    cpus: Option<u32>,
    /// Memory of each [default: 1GiB, or 2GiB with Kubernetes]
    #[arg(long, value_name = "SIZE", value_parser = crate::commands::machines::memory)]
    memory: Option<ByteSize>,
    /// Let the nodes reach no network but each other
    #[arg(long, env = "ASHLAR_VM_OFFLINE", value_parser = clap::builder::FalseyValueParser::new())]
    offline: bool,
    /// Where the switch's DHCP server takes addresses from
    #[arg(long, default_value = "10.0.2.0/24", value_name = "CIDR")]
    subnet: Ipv4Net,
    /// A node config for new nodes to begin with
    #[arg(long, value_name = "FILE")]
    node_config: Option<PathBuf>,
    /// How long to wait for each step
    #[arg(long, default_value = "600", value_name = "SECS")]
    timeout: Span,
}

#[derive(clap::Args)]
pub struct Down {
    /// Only shut the VMs down, so that `up` starts them again
    #[arg(long)]
    keep: bool,
    /// Do not ask before deleting their disks. Only a terminal is asked
    #[arg(long, short)]
    yes: bool,
}

/// The project's switch, and the VMs on it.
fn existing(context: &Context) -> Result<(Switch, Vec<Stored>)> {
    let (name, project) = (Plan::load(&context.dir)?.manifest.name, context.dir.canonicalize()?);
    let mut vms = Vec::new();
    for vm in store::list()? {
        if let Some(record) =
            vm.record()?.filter(|record| record.plug.as_ref().is_some_and(|plug| plug.switch == name))
        {
            let other = record.project.display();
            ensure!(
                record.project == project || !record.project.exists(),
                "the cluster {name} belongs to the project in {other}; rename one of the images"
            );
            vms.push(vm);
        }
    }
    Ok((Switch::named(&name)?, vms))
}

/// What the VM's console last said that it waits for, unless it has been ready since.
fn phase(vm: &str) -> Option<String> {
    let text = console::whole(&Stored::named(vm).ok()?.folder);
    text.lines().rev().filter_map(console::event).find_map(|event| match event {
        Event::Waiting(what) | Event::Failed(what) => Some(Some(what.to_owned())),
        Event::Ready => Some(None),
        _ => None,
    })?
}

impl Up {
    fn power_on(
        &self,
        context: &Context,
        switch: &Switch,
        vm: &Stored,
        config: Option<String>,
    ) -> Result<()> {
        let file = tempfile::Builder::new().suffix(".toml").tempfile()?;
        config.iter().try_for_each(|config| std::fs::write(&file, config))?;
        let is_new_with_kubernetes =
            config.is_some() && Plan::load(&context.dir)?.manifest.includes(kubernetes::LAYER);
        let node_config = config.map(|_| file.path().into());
        let hardware = Hardware {
            cpus: self.cpus,
            memory: self.memory.or(is_new_with_kubernetes.then_some(ByteSize(2 * GIB))),
            node_config,
            switch: Some(switch.name.clone()),
            ..Hardware::default()
        };
        named::power_on(context, vm, &hardware).map(drop)
    }

    fn draft(&self, context: &Context, vm: &Stored) -> Result<Draft> {
        let mut draft = Draft::read(&context.dir, self.node_config.as_deref())?;
        draft.table.insert("hostname".into(), vm.name.replace('_', "-").into());
        if !self.roles.is_empty() {
            let roles = draft.table.entry("roles").or_insert_with(|| toml::value::Array::new().into());
            let roles = roles.as_array_mut().context("roles is not a list")?;
            let new: Vec<_> =
                self.roles.iter().map(|role| role.as_str().into()).filter(|it| !roles.contains(it)).collect();
            roles.extend(new);
        }
        Ok(draft)
    }

    pub async fn run(self, context: &Context) -> Result<()> {
        let (switch, mut vms) = existing(context)?;
        let mut new = Vec::new();
        for vm in (1..=PORTS).map(|n| Stored::named(&format!("{}-{n}", switch.name))) {
            let vm = vm?;
            if vms.len() + new.len() < self.nodes.into() && vm.record()?.is_none() {
                self.draft(context, &vm)?;
                new.push(vm);
            }
        }
        ensure!(
            vms.is_empty() || self.roles.is_empty(),
            "the cluster exists; give it roles with `ashlar cluster role add`"
        );
        switch.start(self.subnet, self.offline)?;
        if vms.is_empty() {
            ensure!(
                !new.is_empty(),
                "every name that a node could have is taken by another VM; see `ashlar vm list`"
            );
            vms.push(new.remove(0));
            self.power_on(context, &switch, &vms[0], Some(self.draft(context, &vms[0])?.founding()?))?;
        }
        vms.iter().try_for_each(|vm| self.power_on(context, &switch, vm, None))?;
        vms.iter().try_for_each(|vm| {
            named::wait_until_ready(context, vm, &Hardware::default(), self.timeout.0).map(drop)
        })?;

        // The switch's DHCP server remembers nothing, so the addresses may be new.
        let mut members = Vec::new();
        for vm in &vms {
            members.extend(
                is_member(&Trust::default().operator(context), &vm.name).await.then(|| vm.name.clone()),
            );
        }
        ensure!(
            !members.is_empty(),
            "none of the VMs is in a cluster; delete them with `ashlar cluster down`"
        );
        let operator = Trust::default().operator(context);
        locate(&operator, &members).await?;
        Known::forget_deleted(&context.dir)?;
        let mut cluster = Cluster::via(&operator, &members[0], None).await?;
        self.wait_until_up(&mut cluster, &members).await?;
        if !new.is_empty() {
            let (valid_for_seconds, max_uses) =
                (3600 + self.timeout.0.as_secs(), Some(new.len().try_into()?));
            let join = make_ticket(
                &mut cluster,
                Ticket { valid_for_seconds, max_uses, approves: true, ..Ticket::default() },
            )
            .await?;
            for vm in &new {
                self.power_on(context, &switch, vm, Some(self.draft(context, vm)?.joining(&join)?))?;
            }
            new.iter().try_for_each(|vm| {
                named::wait_until_ready(context, vm, &Hardware::default(), self.timeout.0).map(drop)
            })?;
            members.extend(new.iter().map(|vm| vm.name.clone()));
            self.wait_until_up(&mut cluster, &members).await?;
        }
        terminal::done(context, &format!("the cluster is up: {}", members.join(", ")))
    }

    async fn wait_until_up(&self, cluster: &mut Cluster, vms: &[String]) -> Result<()> {
        note(&format!("Waiting for {} to be up", vms.join(", ")));
        let (deadline, mut said, mut pause) =
            (Instant::now() + self.timeout.0, None, Duration::from_millis(250));
        let is_up = |node: &NodeEntry, id: &str| {
            let is_ready = |record: &ashlar_api::v1::NodeRecord| {
                let runs_all = |report: &Report| {
                    let mut possible =
                        record.roles.iter().filter(|role| report.available_roles.contains(role));
                    report.ready && possible.all(|role| report.roles.contains(role))
                };
                record.state() == NodeState::Up && record.report.as_ref().is_some_and(runs_all)
            };
            node.healthy && node.record.as_ref().is_some_and(|record| record.id == id && is_ready(record))
        };
        loop {
            let late = cluster.nodes().await.map(|nodes| {
                let is_late = |vm: &&String| {
                    store::node_in(vm).is_none_or(|id| !nodes.iter().any(|node| is_up(node, &id)))
                };
                vms.iter().find(is_late)
            });
            if let Ok(Some(vm)) = late
                && let Some(phase) = phase(vm).filter(|phase| said.as_ref() != Some(phase))
            {
                note(&format!("Waiting for {vm}: {}", said.insert(phase)));
            }
            // Each look costs a slow node time that it needs for starting.
            pause = (2 * pause).min(Duration::from_secs(3));
            match late {
                Ok(None) => return Ok(()),
                _ if Instant::now() < deadline => sleep(pause).await,
                Ok(Some(vm)) => {
                    anyhow::bail!("{vm} is not up after {}; see `ashlar vm console {vm}`", self.timeout)
                }
                Err(error) => return Err(error).context("the cluster did not come together"),
            }
        }
    }
}

impl Down {
    pub fn run(self, context: &Context) -> Result<()> {
        let (switch, vms) = existing(context)?;
        if self.keep {
            let stopped = std::thread::scope(|scope| {
                let stopping: Vec<_> = vms.iter().map(|vm| scope.spawn(|| named::stop(vm))).collect();
                stopping.into_iter().flat_map(|thread| thread.join()).collect::<Result<()>>()
            });
            stopped?;
        } else {
            if !self.yes && !vms.is_empty() {
                let names: Vec<_> = vms.iter().map(|vm| vm.name.as_str()).collect();
                let answer =
                    terminal::ask(&format!("This deletes the disks of {}. Go on? [y/N]", names.join(", ")))?;
                ensure!(
                    answer.is_none_or(|answer| matches!(&*answer, "y" | "yes")),
                    "nothing was deleted; --keep only shuts them down"
                );
            }
            vms.iter().try_for_each(named::remove)?;
            Known::forget_deleted(&context.dir)?;
        }
        switch.remove()?;
        terminal::done(
            context,
            &format!("{} {}", if self.keep { "stopped" } else { "deleted" }, counted(vms.len(), "VM")),
        )
    }
}
