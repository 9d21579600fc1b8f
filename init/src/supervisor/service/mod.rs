//! The life of one service: wait, start, watch, stop, backoff, and again.
//!
//! No process of one run outlives it, and the backoff grows for as long as the service keeps failing.

mod conditions;
mod scheduled;

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use ashlar_disk::restore;
use ashlar_formats::service::{Restart, STATE_FOLDERS, ServiceSpec, Services};
use ashlar_formats::signal;
use ashlar_formats::status::{Exit, ServiceState, ServiceStatus};
use ashlar_formats::units::{MIB, Span};
use rustix::process::Signal;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::cgroup::Cgroup;
use super::inputs::{self, Inputs};
use super::output::Capture;
use super::spawn::Sandbox;
use super::{ROLE_MANAGER, account, denials, health, plan, setup};
use crate::node::Node;
use crate::process::Child;
use crate::task::{self, lock};

/// After so many failures in a row the node reports the service as failed. It still keeps trying.
const FAILURES_TO_REPORT: u32 = 5;
/// Being healthy for this long forgives earlier failures.
const STEADY: Duration = Duration::from_secs(30);
/// How many of its last lines a failure quotes. The very last is often only a row of carets.
const QUOTED_LINES: usize = 4;
/// How long killed processes may take to go. One stuck in the kernel is left behind.
const KILL_LIMIT: Duration = Duration::from_secs(5);

const RESTORE_LIMIT: Duration = Duration::from_secs(3600);

/// `Run`, sent again, means restart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Run,
    Stop,
}

enum End {
    Ordered,
    Finished,
    /// Why, and how long it had run.
    Failed(String, Duration),
}

pub struct Service {
    node: Arc<Node>,
    name: String,
    spec: ServiceSpec,
    /// All that were declared with it.
    declared: Arc<Services>,
    /// What its last run was given.
    given: Mutex<Option<Inputs>>,
}

/// How long a service must stay up before it counts as healthy, if its last run failed after `lifetime`.
fn probation(lifetime: Duration) -> Duration {
    if lifetime < STEADY { (2 * lifetime + Duration::from_secs(1)).min(STEADY) } else { Duration::ZERO }
}

fn quote(output: &[String]) -> String {
    let lines: Vec<_> = output.iter().map(|line| line.trim()).filter(|line| !line.is_empty()).collect();
    match lines[lines.len().saturating_sub(QUOTED_LINES)..] {
        [] => String::new(),
        [line] => format!("; its last line was: {line}"),
        ref lines => format!("; its last lines were: {}", lines.join(" | ")),
    }
}

fn out_of_memory(sandbox: &Sandbox) -> String {
    let files = sandbox.scratch.as_ref().map(|scratch| scratch.used()).filter(|used| used.0 >= MIB);
    format!(
        "ran out of memory{}",
        files.map(|used| format!(", of which files in /tmp and /dev/shm took {used}")).unwrap_or_default()
    )
}

async fn next_order(orders: &mut watch::Receiver<Order>) {
    // The sender lives for as long as the service does.
    let _ = orders.changed().await;
}

impl Service {
    pub fn new(node: Arc<Node>, name: &str, spec: ServiceSpec, declared: Arc<Services>) -> Arc<Self> {
        let service = Arc::new(Self { node, name: name.into(), spec, declared, given: Mutex::default() });
        service.report(|_| {});
        service
    }

    fn report(&self, change: impl FnOnce(&mut ServiceStatus)) {
        self.node.update(|status| change(status.services.entry(self.name.clone()).or_default()));
    }

    fn enter(&self, state: ServiceState, detail: Option<String>) {
        self.report(|status| (status.state, status.detail) = (state, detail));
    }

    fn status(&self) -> ServiceStatus {
        self.node.status.borrow().services.get(&self.name).cloned().unwrap_or_default()
    }

    /// A run of a schedule leaves the node ready.
    fn running_state(&self) -> ServiceState {
        if self.spec.schedule.is_some() { ServiceState::Running } else { ServiceState::Starting }
    }

    fn part(&self) -> String {
        format!("service {}", self.name)
    }

    /// Returns when it was ordered to stop, and has.
    pub async fn supervise(self: Arc<Self>, orders: watch::Receiver<Order>) {
        match self.spec.schedule.as_deref().and_then(|schedule| schedule.parse().ok()) {
            Some(schedule) => self.run_on_schedule(schedule, orders).await,
            None => self.keep_running(orders).await,
        }
        inputs::remove_files(&self.name);
        Cgroup::of(&self.name).remove();
        self.node.recover(&self.part());
        self.node.warn(&self.part(), None);
        self.node.update(|status| drop(status.services.remove(&self.name)));
    }

    async fn keep_running(self: &Arc<Self>, mut orders: watch::Receiver<Order>) {
        let mut must_last = Duration::ZERO;
        while *orders.borrow_and_update() == Order::Run {
            let end =
                task::contained(self.clone().run_once(orders.clone(), std::mem::take(&mut must_last))).await;
            let not_started = |error| End::Failed(format!("could not be started: {error:#}"), Duration::ZERO);
            let backoff = match end.unwrap_or_else(not_started) {
                End::Ordered => Duration::ZERO,
                End::Finished => {
                    self.enter(ServiceState::Finished, None);
                    self.node.recover(&self.part());
                    Duration::MAX
                }
                End::Failed(why, lifetime) => {
                    must_last = probation(lifetime);
                    self.failed(why)
                }
            };
            tokio::select! {
                _ = timeout(backoff, next_order(&mut orders)) => {}
                () = self.inputs_changed() => {}
            }
            self.report(|status| status.restarts += 1);
        }
    }

    /// Reports a failure, and gives the backoff before the next try.
    fn failed(&self, why: String) -> Duration {
        self.report(|status| {
            status.failures = status.failures.saturating_add(1);
            status.last_failure = Some(why.clone());
        });
        let ServiceStatus { failures, last_output, .. } = self.status();
        let for_good = self.spec.restart == Restart::Never;
        let backoff = if for_good { Duration::MAX } else { task::backoff(failures) };
        if !for_good {
            log::warn!("service {} {why}; starting it again in {backoff:?}", self.name);
        }
        if (for_good || failures >= FAILURES_TO_REPORT)
            && !self.node.status.borrow().failures.contains_key(&self.part())
        {
            self.node.fail(&self.part(), &format!("service {} {why}{}", self.name, quote(&last_output)));
        }
        self.enter(if for_good { ServiceState::Failed } else { ServiceState::Restarting }, Some(why));
        backoff
    }

    async fn run_once(
        self: Arc<Self>,
        mut orders: watch::Receiver<Order>,
        must_last: Duration,
    ) -> Result<End> {
        let sandbox = tokio::select! {
            biased;
            () = next_order(&mut orders) => return Ok(End::Ordered),
            sandbox = self.prepare() => sandbox?,
        };
        if let Some(end) = self.set_up(&sandbox, &mut orders).await? {
            self.clear_away(sandbox).await;
            return Ok(end);
        }
        let (child, pipe) = sandbox.start(&self.spec.command)?;
        let (output, started) = (Capture::start(&self.name, pipe), Instant::now());
        self.report(|status| {
            (status.state, status.detail, status.pid) = (self.running_state(), None, Some(child.pid))
        });
        let end = tokio::select! {
            biased;
            () = next_order(&mut orders) => End::Ordered,
            exit = child.ended() => match exit {
                Exit::Code(0) if self.spec.is_task() => End::Finished,
                _ if sandbox.cgroup.ran_out_of_memory() => End::Failed(out_of_memory(&sandbox), started.elapsed()),
                exit => End::Failed(exit.to_string(), started.elapsed()),
            },
            // A task is left to finish.
            () = self.inputs_changed(), if !self.spec.is_task() => {
                log::info!("service {} is restarted, since something that it was given has changed", self.name);
                End::Ordered
            }
            () = self.held(), if !self.spec.is_task() => End::Ordered,
            why = self.watch_health(&sandbox, must_last) => End::Failed(why, started.elapsed()),
        };
        let exit = self.stop(&child, &sandbox.cgroup).await;
        let last_output = output.finish().await;
        self.clear_away(sandbox).await;
        if matches!(end, End::Failed(..)) && !self.spec.privileged {
            for denial in
                denials::hidden_paths(&self.name, &self.spec, &last_output, |path| Path::new(path).exists())
            {
                denials::report(&self.node, &self.name, denial);
            }
        }
        self.report(|status| (status.pid, status.last_exit, status.last_output) = (None, exit, last_output));
        if matches!(end, End::Ordered) {
            log::info!("service {} stopped", self.name);
        }
        Ok(end)
    }

    async fn clear_away(&self, sandbox: Sandbox) {
        if let Some(scratch) = sandbox.scratch {
            scratch.remove().await;
        }
        inputs::remove_files(&self.name);
    }

    /// Runs its setup command if that is due. Gives how the run ended, unless the service may start.
    async fn set_up(&self, sandbox: &Sandbox, orders: &mut watch::Receiver<Order>) -> Result<Option<End>> {
        let Some(setup) = &self.spec.setup else { return Ok(None) };
        let data = setup::Data::of(&self.name, setup);
        if !data.begin().await? {
            return Ok(None);
        }
        self.enter(self.running_state(), Some("running its setup command".into()));
        let (child, pipe) = sandbox.start(&setup.command)?;
        let output = Capture::start(&self.name, pipe);
        let end = tokio::select! {
            biased;
            () = next_order(orders) => End::Ordered,
            exit = child.ended() => match exit {
                Exit::Code(0) => return data.finish().await.map(|()| None),
                exit => End::Failed(format!("could not be set up: {} {exit}", setup.command[0]), Duration::ZERO),
            },
        };
        let exit = self.stop(&child, &sandbox.cgroup).await;
        let last_output = output.finish().await;
        self.report(|status| (status.last_exit, status.last_output) = (exit, last_output));
        Ok(Some(end))
    }

    async fn prepare(&self) -> Result<Sandbox> {
        let inputs = self.wait_until_startable().await;
        *lock(&self.given) = Some(inputs.clone());
        // From here on, whoever needs all services stopped waits for this one.
        self.enter(self.running_state(), None);
        let account = match self.name.as_str() {
            ROLE_MANAGER => None,
            name => {
                let folder = Path::new(STATE_FOLDERS).join(name);
                task::blocking("finishing a restore", RESTORE_LIMIT, move || Ok(restore::finish(&folder)?))
                    .await?;
                Some(account::open(name, self.spec.clone(), self.declared.clone()).await?)
            }
        };
        Sandbox::new(&self.name, &self.spec, account, &inputs).await
    }

    /// Returns why the service must be restarted. A task is only ever waited for.
    async fn watch_health(&self, sandbox: &Sandbox, must_last: Duration) -> String {
        if self.spec.is_task() {
            return std::future::pending().await;
        }
        let mut watch = health::Watch::new(self.spec.health.as_ref());
        let (started, mut was_slow) = (Instant::now(), false);
        if !must_last.is_zero() {
            self.enter(
                ServiceState::Starting,
                Some("it has been failing, so it must stay up to count".into()),
            );
            sleep(must_last).await;
        }
        let mut took = Duration::ZERO;
        loop {
            sleep(watch.pause(took)).await;
            let asked = Instant::now();
            let result = health::probe(self.spec.health.as_ref(), sandbox).await;
            took = asked.elapsed();
            let detail = result.err().map(|error| format!("{error:#}"));
            let Some(state) = watch.judge(detail.is_none(), started.elapsed()) else {
                return format!("failed its health check: {}", detail.unwrap_or_default());
            };
            if state == ServiceState::Starting
                && started.elapsed() > health::SLOW_START
                && !std::mem::replace(&mut was_slow, true)
            {
                let (name, limit, why) =
                    (&self.name, Span(health::SLOW_START), detail.as_deref().unwrap_or_default());
                self.node.fail(
                    &self.part(),
                    &format!("service {name} is not healthy after {limit}, and is left running: {why}"),
                );
            }
            self.enter(state, detail);
            // One that has been failing may be only a moment from its next failure.
            if self.status().state.is_healthy() && started.elapsed() >= STEADY {
                self.report(|status| status.failures = 0);
                self.node.recover(&self.part());
            }
        }
    }

    async fn stop(&self, child: &Child, cgroup: &Cgroup) -> Option<Exit> {
        if self.spec.schedule.is_none() {
            self.enter(ServiceState::Stopping, None);
        }
        let asked = self.spec.stop_signal.as_deref().and_then(signal::number);
        child.signal(asked.and_then(Signal::from_named_raw).unwrap_or(Signal::TERM));
        let grace = plan::grace(&self.spec);
        if timeout(grace, child.ended()).await.is_err() {
            log::warn!("service {} did not stop within {grace:?}; killing it", self.name);
        }
        child.signal(Signal::KILL);
        let _ = timeout(KILL_LIMIT, cgroup.kill()).await;
        timeout(Duration::from_secs(1), child.ended()).await.ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_that_dies_after_the_same_time_again_never_counts_as_healthy() {
        for lifetime in (0..30_000).step_by(250).map(Duration::from_millis) {
            assert!(probation(lifetime) > lifetime);
        }
        assert_eq!(probation(STEADY), Duration::ZERO);
    }

    #[test]
    fn a_failure_quotes_more_than_a_row_of_carets() {
        let output = ["starting", "a", "b", "error: no such key", "", "   ^^^^"].map(String::from);
        assert_eq!(quote(&output), "; its last lines were: a | b | error: no such key | ^^^^");
    }
}
