//! Health checks, and what a run of their results means.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use ashlar_formats::image::ROLE_MANAGER_PATH;
use ashlar_formats::service::{Health, http_target};
use ashlar_formats::status::ServiceState;
use ashlar_formats::units::Span;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::spawn::Sandbox;

/// A service with no check is healthy once it has run this long.
const A_MOMENT: Duration = Duration::from_millis(500);
/// So many failed checks in a row restart a service that was healthy.
const STRIKES: u32 = 3;
/// A service that is not healthy after this long is reported. It may be recovering its data, so it runs on.
pub const SLOW_START: Duration = Duration::from_secs(300);

fn or_seconds(span: Option<Span>, default: u64) -> Duration {
    span.unwrap_or(Span::seconds(default)).0
}

pub struct Watch {
    interval: Duration,
    start_timeout: Option<Span>,
    pause: Duration,
    /// Failed checks since the last good one. None before the first good one.
    strikes: Option<u32>,
}

impl Watch {
    pub fn new(health: Option<&Health>) -> Self {
        Self {
            interval: or_seconds(health.and_then(|health| health.interval), 10),
            start_timeout: health.and_then(|health| health.start_timeout),
            pause: if health.is_some() { Duration::from_millis(30) } else { A_MOMENT },
            strikes: None,
        }
    }

    /// Until the next check, after one that `took` so long. A starting service is asked often, so that readiness
    /// follows it closely, but on a slow machine the checks must leave it the processor.
    pub fn pause(&self, took: Duration) -> Duration {
        self.pause.max(took.saturating_mul(4).min(self.interval).min(Duration::from_secs(10)))
    }

    /// The service's state after a check, or None if it is to be restarted.
    pub fn judge(&mut self, passed: bool, age: Duration) -> Option<ServiceState> {
        self.strikes = if passed { Some(0) } else { self.strikes.map(|strikes| strikes + 1) };
        self.pause = match self.strikes {
            Some(_) => self.interval,
            None => (self.pause * 5 / 4).min(Duration::from_secs(1)),
        };
        match self.strikes {
            Some(0) => Some(ServiceState::Healthy),
            Some(strikes) => (strikes < STRIKES).then_some(ServiceState::Unhealthy),
            None => self.start_timeout.is_none_or(|limit| age < limit.0).then_some(ServiceState::Starting),
        }
    }
}

pub async fn probe(health: Option<&Health>, sandbox: &Sandbox) -> Result<()> {
    let Some(health) = health else { return Ok(()) };
    let check = async {
        match (health.tcp, &health.http, &health.exec) {
            (Some(port), ..) => connect(port).await.map(drop),
            (_, Some(url), _) => get(url).await,
            (.., Some(command)) => {
                let (exit, said) = sandbox.run(command).await?;
                // Our own checks say all that there is to know.
                if let Some(cause) = said.strip_prefix("Error: ").filter(|_| command[0] == ROLE_MANAGER_PATH)
                {
                    ensure!(exit.is_success(), "{cause}");
                }
                let colon = if said.is_empty() { "" } else { ": " };
                ensure!(exit.is_success(), "{} {exit}{colon}{said}", command[0]);
                Ok(())
            }
            _ => Ok(()),
        }
    };
    let limit = or_seconds(health.timeout, 5);
    timeout(limit, check).await.map_err(|_| anyhow!("no answer within {limit:?}"))?
}

async fn connect(port: u16) -> Result<TcpStream> {
    match TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
        Ok(stream) => Ok(stream),
        Err(error) => {
            TcpStream::connect((Ipv6Addr::LOCALHOST, port)).await.map_err(|_| anyhow!("port {port}: {error}"))
        }
    }
}

async fn get(url: &str) -> Result<()> {
    let (port, path) = http_target(url).context("the URL is not valid")?;
    let mut stream = connect(port).await?;
    stream
        .write_all(
            format!("GET {path} HTTP/1.1\r\nHost: localhost:{port}\r\nConnection: close\r\n\r\n").as_bytes(),
        )
        .await?;
    let mut first_line = String::new();
    BufReader::new(stream.take(256)).read_line(&mut first_line).await?;
    let code =
        first_line.strip_prefix("HTTP/").and_then(|rest| rest.split_whitespace().nth(1)?.parse::<u16>().ok());
    let code = code.with_context(|| format!("{url} did not answer in HTTP"))?;
    ensure!((200..400).contains(&code), "{url} answered {code}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use ServiceState::{Healthy, Starting, Unhealthy};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_slow_start_is_allowed_and_three_strikes_are_not() {
        let mut watch = Watch::new(Some(&Health::default()));
        let states = [false, false, false, false, true, false, true, false, false, false]
            .map(|passed| watch.judge(passed, Duration::ZERO));
        let expected =
            [Starting, Starting, Starting, Starting, Healthy, Unhealthy, Healthy, Unhealthy, Unhealthy];
        assert_eq!((&states[..9], states[9]), (&expected.map(Some)[..], None));
        assert_eq!(Watch::new(Some(&Health::default())).judge(false, Duration::MAX), Some(Starting));
        let impatient = Health { start_timeout: Some(Span::seconds(300)), ..Health::default() };
        assert_eq!(Watch::new(Some(&impatient)).judge(false, SLOW_START), None);
    }

    proptest! {
        #[test]
        fn healthy_means_that_the_last_check_passed(results: Vec<bool>) {
            let mut watch = Watch::new(Some(&Health::default()));
            for passed in results {
                prop_assert_eq!(watch.judge(passed, Duration::ZERO) == Some(Healthy), passed);
                prop_assert!((Duration::from_millis(30)..=watch.interval).contains(&watch.pause(Duration::ZERO)));
            }
        }
    }
}
