//! Resolves host names on threads of their own.
//!
//! The system's resolver blocks, and goes on after the connection has timed out. On Tokio's
//! blocking pool, a dead name server would soon take all the threads that cache hits need.

use std::{
    io,
    net::{SocketAddr, ToSocketAddrs},
    thread,
};

use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use tokio::sync::{Semaphore, oneshot};

pub(super) async fn resolve(name: Name) -> io::Result<Vec<SocketAddr>> {
    static THREADS: Semaphore = Semaphore::const_new(MAX_THREADS);
    let permit = THREADS.acquire().await.map_err(io::Error::other)?;
    let (sender, receiver) = oneshot::channel();
    thread::Builder::new().spawn(move || {
        let _ = sender.send((name.as_str(), 0).to_socket_addrs().map(Vec::from_iter));
        drop(permit);
    })?;
    receiver.await.map_err(io::Error::other)?
}

/// Resolves the name of an HTTP proxy. The operator chose the proxy, so any address is allowed.
pub(super) struct ProxyResolver;

impl Resolve for ProxyResolver {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async { Ok(Box::new(resolve(name).await?.into_iter()) as Addrs) })
    }
}

const MAX_THREADS: usize = 48;

#[cfg(test)]
mod tests {
    use std::{sync::mpsc, time::Duration};

    use super::*;

    #[test]
    fn resolving_needs_no_thread_of_the_blocking_pool() {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_time().max_blocking_threads(1).build().unwrap();
        let (_release, released) = mpsc::channel::<()>();
        runtime.spawn_blocking(move || released.recv());
        let addresses = runtime.block_on(async {
            tokio::time::timeout(Duration::from_secs(60), resolve("localhost".parse().unwrap()))
                .await
        });
        assert!(addresses.unwrap().unwrap().iter().any(|address| address.ip().is_loopback()));
    }
}
