//! IPv6. The kernel does SLAAC.

pub async fn run(_port: super::clients::Port) {
    std::future::pending().await
}
