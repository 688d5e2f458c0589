//! Decides which IP addresses a pull may connect to.

use std::{
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

use ipnet::IpNet;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};

use super::dns;
use crate::{
    error::{Code, Error},
    request::Options,
};

/// `loopback` is false if a remote server named the address, as in a redirect.
pub(super) fn check(address: IpAddr, loopback: bool, denied: &[IpNet]) -> Result<(), Error> {
    let plain = embedded_ipv4(address);
    let reason = if denied.iter().any(|net| net.contains(&address) || net.contains(&plain)) {
        "it is in denyNetworks"
    } else if is_link_local_or_metadata(plain) {
        "it is a link-local or cloud metadata address"
    } else if !loopback && is_loopback(plain) {
        "a server elsewhere may not point at this machine's loopback"
    } else {
        return Ok(());
    };
    Err(Error::new(Code::ForbiddenSource, format!("refusing to connect to {address}: {reason}")))
}

/// Connecting to an unspecified address reaches this machine too.
pub(super) fn is_loopback(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(v4) => v4.is_loopback() || v4.octets()[0] == 0,
        IpAddr::V6(v6) => v6.is_loopback() || v6.is_unspecified(),
    }
}

fn is_link_local_or_metadata(address: IpAddr) -> bool {
    match address {
        // The metadata services of Alibaba, Azure and Oracle are outside the link-local range.
        IpAddr::V4(v4) => {
            v4.is_link_local()
                || matches!(
                    v4.octets(),
                    [100, 100, 100, 200] | [168, 63, 129, 16] | [192, 0, 0, 192]
                )
        }
        // The IPv6 metadata services of Amazon and Google.
        IpAddr::V6(v6) => {
            v6.is_unicast_link_local()
                || matches!(
                    v6.segments(),
                    [0xfd00, 0xec2, ..] | [0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254]
                )
        }
    }
}

/// The IPv4 address inside an IPv4-mapped or NAT64 address, or else the address itself.
fn embedded_ipv4(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(v6) if matches!(v6.segments(), [0x64, 0xff9b, 0, 0, 0, 0, ..]) => {
            Ipv4Addr::from_bits(v6.to_bits() as u32).into()
        }
        _ => address.to_canonical(),
    }
}

/// A resolver that drops forbidden addresses. The client connects to exactly the addresses that
/// were checked, so a name cannot be rebound in between.
pub(super) struct AddressGuard {
    pub(super) options: Arc<Options>,
    pub(super) loopback: bool,
}

impl Resolve for AddressGuard {
    fn resolve(&self, name: Name) -> Resolving {
        let (options, loopback) = (self.options.clone(), self.loopback);
        Box::pin(async move {
            let mut addresses = dns::resolve(name).await?;
            let mut refusal = None;
            addresses.retain(|address| {
                check(address.ip(), loopback, &options.deny_networks)
                    .map_err(|error| refusal = Some(error))
                    .is_ok()
            });
            match refusal {
                Some(error) if addresses.is_empty() => Err(error.into()),
                _ => Ok(Box::new(addresses.into_iter()) as Addrs),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_allowed_depending_on_who_named_it() {
        let denied = ["10.1.0.0/16".parse().unwrap(), "2001:db8:1::/48".parse().unwrap()];
        let never = "169.254.169.254 ::ffff:169.254.169.254 64:ff9b::a9fe:a9fe fe80::1 100.100.100.200 \
            168.63.129.16 192.0.0.192 fd00:ec2::254 fd20:ce::254 10.1.2.3 ::ffff:10.1.2.3 2001:db8:1::5";
        let only_named = "127.0.0.1 127.9.9.9 0.0.0.0 ::1 :: ::ffff:127.0.0.1";
        let always = "10.2.0.1 192.0.2.7 100.100.100.201 2001:db8:2::5 fd00:1::1";
        for (addresses, expected) in
            [(never, [false, false]), (only_named, [true, false]), (always, [true, true])]
        {
            for address in addresses.split_whitespace() {
                let allowed = [true, false]
                    .map(|loopback| check(address.parse().unwrap(), loopback, &denied).is_ok());
                assert_eq!(allowed, expected, "{address}");
            }
        }
    }
}
