//! One connection to a Kubernetes API server, for untyped JSON. Every call has a deadline.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fmt::Display;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ashlar_formats::kubernetes::SERVER_NAME;
use http_body_util::{BodyExt, Full, Limited};
pub use hyper::Method;
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper::header::{ACCEPT, CONTENT_TYPE, USER_AGENT};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use serde_json::Value;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::programs::{AUTHORITY_FILE, IDENTITY_FILE};

const CALL_LIMIT: Duration = Duration::from_secs(40);
const WATCH_TIME: Duration = Duration::from_secs(300);
const LARGEST_REPLY: usize = 64 << 20;
const JSON: &str = "application/json";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The server's HTTP status, and its message.
    #[error("{1}")]
    Refused(u16, String),
    #[error("no answer from the Kubernetes API: {0}")]
    Unreachable(String),
}

impl Error {
    pub fn is(&self, status: u16) -> bool {
        matches!(self, Self::Refused(found, _) if *found == status)
    }
}

fn lost(cause: impl Display) -> Error {
    Error::Unreachable(cause.to_string())
}

fn refused(status: u16, body: &Value) -> Error {
    // A health endpoint answers in text, with a line for each check.
    let failing: Vec<_> =
        text(body, "").lines().filter_map(|line| line.strip_prefix("[-]")?.split(' ').next()).collect();
    let message = match body["message"].as_str() {
        Some(message) => message.into(),
        None if failing.is_empty() => format!("HTTP status {status}"),
        None => format!("these checks fail: {}", failing.join(", ")),
    };
    Error::Refused(status, message)
}

/// The text at a JSON pointer, or none.
pub fn text<'a>(value: &'a Value, pointer: &str) -> &'a str {
    value.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

/// The list at a JSON pointer, or an empty one.
pub fn items<'a>(value: &'a Value, pointer: &str) -> &'a [Value] {
    value.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

/// Makes `word` one part of a URL.
pub fn escaped(word: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
    word.bytes().map(|b| if is_plain(b) { char::from(b).into() } else { format!("%{b:02X}") }).collect()
}

/// A namespace, which may be empty, and a name.
pub type Key = (String, String);
pub type Listed<T> = BTreeMap<Key, T>;
/// None until the objects have been listed.
pub type Mirror<T> = watch::Sender<Option<Listed<T>>>;

/// The key of an object that has no namespace.
pub fn global(name: &str) -> Key {
    (String::new(), name.into())
}

/// The objects as they are now, once they have been listed.
pub async fn snapshot<T: Clone>(mirror: &mut watch::Receiver<Option<Listed<T>>>) -> Listed<T> {
    let listed = mirror.wait_for(Option::is_some).await;
    listed.ok().and_then(|all| all.clone()).unwrap_or_default()
}

#[derive(Clone)]
pub struct Client(SendRequest<Full<Bytes>>);

impl Client {
    /// To a port of this node, with the certificates in the service's folder.
    pub async fn local(port: u16) -> Result<Self, Error> {
        let [authority, identity] = [AUTHORITY_FILE, IDENTITY_FILE].map(std::fs::read_to_string);
        let (authority, identity) = (authority.map_err(lost)?, identity.map_err(lost)?);
        Self::connect((Ipv4Addr::LOCALHOST, port).into(), &authority, Some(&identity)).await
    }

    /// `authority` and `identity` are in PEM; the second holds a certificate and its key.
    pub async fn connect(
        address: SocketAddr,
        authority: &str,
        identity: Option<&str>,
    ) -> Result<Self, Error> {
        let certificate = |pem: &str| CertificateDer::from_pem_slice(pem.as_bytes()).map_err(lost);
        let mut roots = RootCertStore::empty();
        roots.add(certificate(authority)?).map_err(lost)?;
        let builder = ClientConfig::builder_with_provider(ashlar_api::tls_provider());
        let builder =
            builder.with_safe_default_protocol_versions().map_err(lost)?.with_root_certificates(roots);
        let mut config = match identity {
            Some(pem) => {
                let key =
                    PrivateKeyDer::from_pem_slice(pem.as_bytes()).map_err(|_| lost("a key is damaged"))?;
                builder.with_client_auth_cert(vec![certificate(pem)?], key).map_err(lost)?
            }
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![b"h2".into()];
        let open = async {
            let stream = TcpStream::connect(address).await.map_err(lost)?;
            stream.set_nodelay(true).map_err(lost)?;
            let name = SERVER_NAME.try_into().map_err(lost)?;
            let stream = TlsConnector::from(Arc::new(config)).connect(name, stream).await.map_err(lost)?;
            let mut builder = Builder::new(TokioExecutor::new());
            builder.timer(TokioTimer::new()).keep_alive_interval(Duration::from_secs(15));
            builder.handshake(TokioIo::new(stream)).await.map_err(lost)
        };
        let (sender, connection) = timeout(CALL_LIMIT, open).await.map_err(lost)??;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    async fn open(&self, method: Method, path: &str, kind: &str, body: Vec<u8>) -> Result<Incoming, Error> {
        let request = hyper::Request::builder().method(method).uri(format!("https://{SERVER_NAME}{path}"));
        let request = request.header(CONTENT_TYPE, kind).header(ACCEPT, JSON).header(USER_AGENT, "ashlar");
        let request = request.body(body.into()).map_err(|error| Error::Refused(400, error.to_string()))?;
        let response = timeout(CALL_LIMIT, self.0.clone().send_request(request)).await.map_err(lost)?;
        let (head, body) = response.map_err(lost)?.into_parts();
        match head.status.as_u16() {
            200..300 => Ok(body),
            // The certificate has ended. A new connection gets a new one.
            401 => Err(lost("it does not take the certificate")),
            status => Err(refused(status, &Self::read(body).await?)),
        }
    }

    /// A body that is not JSON reads as a string.
    async fn read(body: Incoming) -> Result<Value, Error> {
        let whole = timeout(CALL_LIMIT, Limited::new(body, LARGEST_REPLY).collect()).await.map_err(lost)?;
        let bytes = whole.map_err(lost)?.to_bytes();
        Ok(serde_json::from_slice(&bytes).unwrap_or_else(|_| String::from_utf8_lossy(&bytes).into()))
    }

    /// None if there is no such thing.
    pub async fn get(&self, path: &str) -> Result<Option<Value>, Error> {
        match self.open(Method::GET, path, JSON, Vec::new()).await {
            Err(error) if error.is(404) => Ok(None),
            body => Self::read(body?).await.map(Some),
        }
    }

    /// A PATCH is a server-side apply, so its path names a `fieldManager`.
    pub async fn send(&self, method: Method, path: &str, body: &Value) -> Result<Value, Error> {
        let kind = if method == Method::PATCH { "application/apply-patch+yaml" } else { JSON };
        Self::read(self.open(method, path, kind, body.to_string().into()).await?).await
    }

    /// A JSON merge patch: null removes a field, and a list is replaced whole.
    pub async fn merge(&self, path: &str, patch: &Value) -> Result<Value, Error> {
        let kind = "application/merge-patch+json";
        Self::read(self.open(Method::PATCH, path, kind, patch.to_string().into()).await?).await
    }

    /// Keeps in `mirror` what `trim` takes of each object at `path`, until that fails.
    pub async fn follow<T: PartialEq>(
        &self,
        path: &str,
        trim: fn(&Value) -> T,
        mirror: &Mirror<T>,
    ) -> Result<Infallible, Error> {
        let key = |object: &Value| {
            (text(object, "/metadata/namespace").into(), text(object, "/metadata/name").into())
        };
        let (mut all, mut next) = (BTreeMap::new(), String::new());
        let joint = if path.contains('?') { '&' } else { '?' };
        let mut version = loop {
            let page = self.get(&format!("{path}{joint}limit=200&continue={next}")).await?;
            let page = page.ok_or_else(|| lost(format!("it has no {path}")))?;
            all.extend(items(&page, "/items").iter().map(|object| (key(object), trim(object))));
            next = escaped(text(&page, "/metadata/continue"));
            if next.is_empty() {
                break escaped(text(&page, "/metadata/resourceVersion"));
            }
        };
        mirror.send_replace(Some(all));
        loop {
            let seconds = WATCH_TIME.as_secs();
            let query =
                format!("watch=1&allowWatchBookmarks=1&timeoutSeconds={seconds}&resourceVersion={version}");
            let mut body = self.open(Method::GET, &format!("{path}{joint}{query}"), JSON, Vec::new()).await?;
            let mut pending = Vec::new();
            while let Some(frame) = timeout(WATCH_TIME + CALL_LIMIT, body.frame()).await.map_err(lost)? {
                pending.extend(frame.map_err(lost)?.into_data().unwrap_or_default());
                if pending.len() > LARGEST_REPLY {
                    return Err(lost("an event has no end"));
                }
                while let Some(end) = pending.iter().position(|byte| *byte == b'\n') {
                    let event: Value =
                        serde_json::from_slice(pending.drain(..=end).as_slice()).map_err(lost)?;
                    let (kind, object) = (text(&event, "/type"), &event["object"]);
                    if kind == "ERROR" {
                        return Err(refused(410, object));
                    }
                    version = escaped(text(object, "/metadata/resourceVersion"));
                    mirror.send_if_modified(|all| {
                        let (all, key) = (all.get_or_insert_default(), key(object));
                        match kind {
                            "DELETED" => all.remove(&key).is_some(),
                            "ADDED" | "MODIFIED" => {
                                all.insert(key.clone(), trim(object)).as_ref() != all.get(&key)
                            }
                            _ => false,
                        }
                    });
                }
            }
        }
    }
}
