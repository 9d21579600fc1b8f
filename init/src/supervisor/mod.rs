//! Runs the role manager, and the services that it declares.
//!
//! ```text
//! role manager ─ Declare ─→ plan ─ start, stop ─→ one task per service ─→ status
//! ```
//!
//! The declaration outlives the role manager, so its crash disturbs no service.

mod account;
pub mod cgroup;
pub mod denials;
mod health;
mod hold;
mod inputs;
mod output;
mod plan;
mod port;
mod scratch;
mod service;
mod setup;
mod spawn;
mod timer;
mod view;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ashlar_formats::image::ROLE_MANAGER_PATH;
use ashlar_formats::service::{self as spec, ServiceSpec, Services};
use ashlar_formats::status::Status;
use ashlar_formats::text::is_name;
use ashlar_formats::units::Span;
use service::{Order, Service};
use tokio::sync::{Notify, watch};

pub use self::hold::Hold;
pub use self::spawn::plan_of;
use crate::node::Node;
use crate::task::lock;

pub const ROLE_MANAGER: &str = "role-manager";

struct Running {
    spec: ServiceSpec,
    orders: watch::Sender<Order>,
    /// It is to be stopped in its turn, and started anew, though it is wanted as it is.
    is_interrupted: bool,
}

pub struct Supervisor {
    pub node: Arc<Node>,
    /// None until the role manager has spoken.
    wanted: Mutex<Option<Arc<Services>>>,
    running: Mutex<BTreeMap<String, Running>>,
    replan: Notify,
    /// Whether exactly the declared services have been started.
    pub converged: watch::Sender<bool>,
}

impl Supervisor {
    pub fn new(node: Arc<Node>) -> Arc<Self> {
        let converged = watch::Sender::new(false);
        Arc::new(Self {
            node,
            wanted: Mutex::default(),
            running: Mutex::default(),
            replan: Notify::new(),
            converged,
        })
    }

    pub fn declare(&self, roles: Vec<String>, services: Services) -> Result<()> {
        ensure!(self.node.power.borrow().is_none(), "the node is shutting down");
        ensure!(roles.iter().all(|role| is_name(role)), "a role's name is not valid");
        spec::check(&services)?;
        let changed = self.want(services);
        self.node.update(|status| {
            status.ready &= !changed;
            status.roles = roles;
        });
        Ok(())
    }

    fn want(&self, services: Services) -> bool {
        let mut wanted = lock(&self.wanted);
        let changed = wanted.as_deref() != Some(&services);
        if changed {
            *wanted = Some(services.into());
            self.converged.send_replace(false);
            self.replan.notify_one();
        }
        changed
    }

    pub fn restart(&self, name: &str) -> Result<()> {
        let running = lock(&self.running);
        let known = || running.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
        let service = running
            .get(name)
            .with_context(|| format!("there is no service {name:?}; the node runs {}", known()))?;
        ensure!(*service.orders.borrow() == Order::Run, "{name} is being stopped");
        service.orders.send_replace(Order::Run);
        Ok(())
    }

    /// The longest that [`Self::stop_services`] should take.
    pub fn time_to_stop(&self) -> Duration {
        plan::time_to_stop(
            &lock(&self.running).iter().map(|(name, service)| (name.clone(), service.spec.clone())).collect(),
        )
    }

    /// Stops the services in order, and returns when they have gone. The role manager stays, to tell of it.
    pub async fn stop_services(&self) {
        self.want(Services::new());
        if !lock(&self.running).is_empty() {
            let _ = self.converged.subscribe().wait_for(|converged| *converged).await;
        }
    }

    /// Tells everything to stop at once, and to stay stopped.
    pub fn stop_all(&self) {
        for service in lock(&self.running).values() {
            service.orders.send_replace(Order::Stop);
        }
    }

    pub async fn run(self: Arc<Self>) -> Result<()> {
        cgroup::prepare()?;
        account::publish().await?;
        spawn::raise_limits();
        port::reserve();
        if !lock(&self.running).contains_key(ROLE_MANAGER) {
            let (command, stop_timeout) = (vec![ROLE_MANAGER_PATH.into()], Some(Span::seconds(2)));
            let usual = ServiceSpec { command, stop_timeout, privileged: true, ..ServiceSpec::default() };
            self.start(
                ROLE_MANAGER,
                ServiceSpec { oom_score_adjust: Some(spec::LAST_TO_BE_KILLED), ..usual },
            );
        }
        let mut statuses = self.node.status.subscribe();
        loop {
            self.reconcile();
            tokio::select! {
                () = self.replan.notified() => {}
                interrupted = statuses.wait_for(|status| self.interrupt(status)) => drop(interrupted?),
            }
        }
    }

    /// Marks the services that run while none may, and says whether there was a new one.
    fn interrupt(&self, status: &Status) -> bool {
        if !status.config.held && !status.storage.disks.values().any(|disk| disk.stops_services) {
            return false;
        }
        let runs = |name: &str| status.services.get(name).is_some_and(|service| service.state.is_running());
        let mut is_new = false;
        for (_, service) in
            lock(&self.running).iter_mut().filter(|(name, _)| *name != ROLE_MANAGER && runs(name))
        {
            is_new |= !std::mem::replace(&mut service.is_interrupted, true);
        }
        is_new
    }

    fn reconcile(self: &Arc<Self>) {
        let Some(wanted) = lock(&self.wanted).clone() else { return };
        let running = lock(&self.running);
        // One that was told to stop cannot stay, even if it is wanted again: it is started anew once gone.
        let is_stopping = |service: &Running| *service.orders.borrow() == Order::Stop;
        let stopping = running.values().any(is_stopping);
        let declared = running.iter().filter(|(name, _)| *name != ROLE_MANAGER);
        // No wanted service has an empty command, so the plan takes an interrupted one for changed.
        let seen = |service: &Running| match service.is_interrupted {
            true => ServiceSpec { command: Vec::new(), ..service.spec.clone() },
            false => service.spec.clone(),
        };
        let plan =
            plan::plan(&declared.map(|(name, service)| (name.clone(), seen(service))).collect(), &wanted);
        for name in &plan.stop {
            running[name].orders.send_replace(Order::Stop);
        }
        drop(running);
        for name in &plan.start {
            self.start(name, wanted[name].clone());
        }
        self.converged.send_replace(plan.stop.is_empty() && !stopping);
    }

    fn start(self: &Arc<Self>, name: &str, spec: ServiceSpec) {
        let (orders, received) = watch::channel(Order::Run);
        lock(&self.running)
            .insert(name.into(), Running { spec: spec.clone(), orders, is_interrupted: false });
        let service =
            Service::new(self.node.clone(), name, spec, lock(&self.wanted).clone().unwrap_or_default());
        let (supervisor, name) = (self.clone(), name.to_owned());
        tokio::spawn(async move {
            service.supervise(received).await;
            lock(&supervisor.running).remove(&name);
            supervisor.converged.send_replace(false);
            supervisor.replan.notify_one();
        });
    }
}
