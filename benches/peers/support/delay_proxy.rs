//! A TCP proxy that delays each request, so that a registry on loopback seems far away.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    thread,
    time::Duration,
};

const DELAY: Duration = Duration::from_millis(50);

/// Starts a proxy that runs until the process ends, and returns its address.
pub(crate) fn start(upstream: &str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, upstream) = (listener.local_addr().unwrap().to_string(), upstream.to_owned());
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(&upstream).unwrap();
            thread::spawn(move || forward(&client, &server));
        }
    });
    address
}

fn forward(mut client: &TcpStream, mut server: &TcpStream) -> io::Result<()> {
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    thread::scope(|scope| {
        scope.spawn(move || io::copy(&mut server, &mut client));
        // A pull's requests have no body, and each arrives in one piece.
        let mut request = [0; 16 << 10];
        while let Ok(length @ 1..) = client.read(&mut request) {
            thread::sleep(DELAY);
            server.write_all(&request[..length])?;
        }
        server.shutdown(Shutdown::Both)
    })
}
