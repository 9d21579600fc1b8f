//! Serves the control socket, which the role manager and through it the operator speak to.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ashlar_formats::control::{MAX_CALL_SIZE, Problem, Reply, Request, SOCKET_PATH};
use ashlar_formats::network::is_hostname;
use ashlar_formats::storage::StorageRequest;
use serde::Serialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::time::timeout;
use zeroize::Zeroizing;

use crate::supervisor::{self, Hold, Supervisor};
use crate::{clock, config, console, install, journal, notes, storage, task, update};

const MAX_CLIENTS: usize = 256;
const CALL_LIMIT: Duration = Duration::from_secs(30);
/// How long a client may leave a reply unread. An operator's pager can be at the other end.
const REPLY_LIMIT: Duration = Duration::from_secs(600);

pub async fn serve(supervisor: Arc<Supervisor>) -> Result<()> {
    let _ = fs::remove_file(SOCKET_PATH);
    let listener =
        UnixListener::bind(SOCKET_PATH).with_context(|| format!("cannot listen on {SOCKET_PATH}"))?;
    fs::set_permissions(SOCKET_PATH, Permissions::from_mode(0o600))?;
    let places = Arc::new(Semaphore::new(MAX_CLIENTS));
    loop {
        let place = places.clone().acquire_owned().await?;
        let (stream, _) = listener.accept().await?;
        if stream.peer_cred().is_ok_and(|peer| peer.uid() == 0) {
            let supervisor = supervisor.clone();
            tokio::spawn(async move {
                serve_connection(stream, supervisor).await;
                drop(place);
            });
        }
    }
}

struct Client {
    from: OwnedReadHalf,
    to: OwnedWriteHalf,
}

async fn serve_connection(stream: UnixStream, supervisor: Arc<Supervisor>) {
    let (from, to) = stream.into_split();
    let mut client = Client { from, to };
    if let Err(error) = answer(&mut client, supervisor).await {
        let _ = client.send(&Reply::<()>::Error(format!("{error:#}"))).await;
    }
}

/// Errors never quote the line, which may hold a key.
fn parse(line: &[u8]) -> Result<Request> {
    serde_json::from_slice(line).map_err(|error| {
        anyhow!(
            "that is not a request: one line of JSON, of at most {MAX_CALL_SIZE} bytes (column {})",
            error.column()
        )
    })
}

/// An installer can be watched, answered and stopped. It has no state to change, and runs no service.
fn is_for_installer(request: &Request) -> bool {
    matches!(
        request,
        Request::Status { .. }
            | Request::WatchConfig
            | Request::Logs(_)
            | Request::ReadNote(_)
            | Request::Storage(StorageRequest::Disks)
            | Request::Answer(_)
            | Request::Power(_)
            | Request::Announce(_)
            | Request::Report { .. }
    )
}

async fn answer(client: &mut Client, supervisor: Arc<Supervisor>) -> Result<()> {
    let mut line = Zeroizing::new(Vec::new());
    let mut reader = BufReader::new((&mut client.from).take(MAX_CALL_SIZE));
    timeout(CALL_LIMIT, reader.read_until(b'\n', &mut line)).await.context("no call came")??;
    let node = supervisor.node.clone();
    let request = parse(&line)?;
    ensure!(
        !node.is_installing() || is_for_installer(&request),
        "this is the installer, which serves only status, disks, logs, answer, reboot and poweroff; wait for the \
         installed node"
    );
    match request {
        Request::Declare { roles, services } => client.reply(supervisor.declare(roles, services)?).await,
        Request::Restart { service } => client.reply(supervisor.restart(&service)?).await,
        Request::Hold { service } => {
            let hold = Hold::take(&node, service)?;
            client.unless_gone(hold.stopped(&node)).await?;
            client.reply(()).await?;
            client.unless_gone(std::future::pending()).await
        }
        Request::GetPlan { service } => client.reply(supervisor::plan_of(&service)?).await,
        Request::ReadNote(note) => client.reply(notes::read(&node, note).await?).await,
        Request::WriteNote(note, text) => client.reply(notes::write(&node, note, text).await?).await,
        Request::Announce(text) => {
            console::say(&format!("ashlar: {text}"));
            install::remote::announced(node, &text);
            client.reply(()).await
        }
        Request::Answer(line) => {
            ensure!(node.is_installing(), "this node is not an installer, and asks nothing");
            client.reply(install::remote::answer(line).await?).await
        }
        Request::ClusterTime(offset) => {
            clock::hear_cluster(offset);
            client.reply(()).await
        }
        Request::Report { part, problem } => {
            match &problem {
                Some(Problem::Failure(cause)) => node.fail(&part, cause),
                _ => node.recover(&part),
            }
            node.update(|status| match &problem {
                Some(Problem::Wait(what)) => drop(status.waits.insert(part.clone(), what.clone())),
                _ => drop(status.waits.remove(&part)),
            });
            node.warn(
                &part,
                if let Some(Problem::Warning(warning)) = problem { Some(warning) } else { None },
            );
            client.reply(()).await
        }
        Request::Hosts(hosts) => {
            let valid = hosts.iter().flat_map(|host| &host.names).all(|name| is_hostname(name));
            ensure!(valid, "a name is not a host name");
            node.hosts.send_replace(hosts);
            client.reply(()).await
        }
        Request::Power(power) => client.reply(()).await.inspect(|()| node.shut_down(power)),
        Request::Status { follow: false } => {
            let status = node.status.borrow().clone();
            client.reply(status).await
        }
        Request::Status { follow: true } => client.follow(node.status.subscribe()).await,
        Request::WatchConfig => client.follow(node.config.subscribe()).await,
        Request::Config(request) => {
            client.reply(task::contained(async move { config::handle(&node, request).await }).await?).await
        }
        Request::Secret(request) => client.reply(crate::secrets::handle(&node, request).await?).await,
        Request::Storage(request) => {
            client.reply(task::contained(async move { storage::handle(&node, request).await }).await?).await
        }
        Request::Update(request) => {
            client.reply(task::contained(async move { update::handle(&node, request).await }).await?).await
        }
        Request::Logs(query) => {
            let (sender, mut records) = mpsc::channel(32);
            let forward = async move {
                while let Some(record) = client.unless_gone(records.recv()).await? {
                    client.reply(record).await?;
                }
                Ok(())
            };
            tokio::try_join!(journal::read(query, sender), forward).map(drop)
        }
    }
}

impl Client {
    async fn send(&mut self, reply: &Reply<impl Serialize>) -> Result<()> {
        let mut line = serde_json::to_vec(reply)?;
        line.push(b'\n');
        Ok(timeout(REPLY_LIMIT, self.to.write_all(&line)).await??)
    }

    async fn reply(&mut self, value: impl Serialize) -> Result<()> {
        self.send(&Reply::Ok(value)).await
    }

    async fn unless_gone<T>(&mut self, wait: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            value = wait => Ok(value),
            _ = self.from.read_u8() => bail!("the client has gone"),
        }
    }

    async fn follow<T: Serialize + Clone>(&mut self, mut values: watch::Receiver<T>) -> Result<()> {
        loop {
            let value = values.borrow_and_update().clone();
            self.reply(value).await?;
            // A boot changes the status in bursts, of which the last is enough.
            tokio::time::sleep(Duration::from_millis(50)).await;
            self.unless_gone(values.changed()).await??;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_call_is_refused_without_being_quoted() {
        assert!(matches!(parse(br#"{"power":"off"}"#), Ok(Request::Power(_))));
        for line in [r#"{"power":"SECRET"}"#, r#""SECRET""#, "SECRET"] {
            let error = parse(line.as_bytes()).unwrap_err().to_string();
            assert!(error.contains("one line of JSON") && !error.contains("SECRET"), "{error}");
        }
    }
}
