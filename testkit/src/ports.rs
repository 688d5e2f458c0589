//! Gives out loopback ports that no other test gets, so that a server can stop or restart unnoticed.

use std::{
    net::TcpListener,
    sync::{
        LazyLock,
        atomic::{AtomicU16, Ordering},
    },
};

/// Ports are taken in turn, from below the range in which the system chooses them.
pub(crate) fn listen() -> TcpListener {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(..12_000).into());
    std::iter::repeat_with(|| 20_000 + NEXT.fetch_add(1, Ordering::Relaxed) % 12_000)
        .find_map(|port| TcpListener::bind(("127.0.0.1", port)).ok())
        .unwrap()
}

/// A port for a program that binds it itself.
pub fn free_port() -> u16 {
    listen().local_addr().unwrap().port()
}
