//! The API server's health check. A process and a TLS handshake are dear while the server starts, so one check keeps
//! asking for a while.

use std::fs;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use ashlar_formats::kubernetes::API_PORT;
use tokio::time::{Instant, sleep};

use crate::client::{Client, Error};
use crate::programs::AUTHORITY_FILE;

const KEEP_ASKING: Duration = Duration::from_secs(20);
const PAUSE: Duration = Duration::from_secs(1);
/// Without a quorum there is nothing that this node could mend.
const PATH: &str = "/readyz?exclude=etcd&exclude=etcd-readiness";

async fn ask(open: &mut Option<Client>, authority: &str) -> Result<()> {
    let client = match open.take() {
        Some(client) => client,
        None => Client::connect((Ipv4Addr::LOCALHOST, API_PORT).into(), authority, None).await?,
    };
    let answer = client.get(PATH).await;
    *open = matches!(answer, Err(Error::Refused(..))).then_some(client);
    answer?.map(drop).context("it has no /readyz")
}

pub async fn check() -> Result<()> {
    let (authority, started, mut open) = (fs::read_to_string(AUTHORITY_FILE)?, Instant::now(), None);
    loop {
        let asked = Instant::now();
        match ask(&mut open, &authority).await {
            Err(_) if started.elapsed() < KEEP_ASKING => {
                sleep(PAUSE.max(asked.elapsed()).min(5 * PAUSE)).await
            }
            answer => return answer,
        }
    }
}
