//! Issues the signed tokens that Distribution accepts.

use std::{
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use aws_lc_rs::{
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair},
};
use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use serde_json::{Value, json};

use crate::{
    PASSWORD, USER, basic,
    certs::Identity,
    server::{Response, Server},
};

pub(super) fn start(authority: Arc<Identity>) -> Server {
    Server::start_with(Some(&authority.for_loopback()), move |request| {
        if request.header("authorization") != Some(&basic(PASSWORD)) {
            return Response::new(401, "");
        }
        let scopes = request.parameters.iter().filter(|(name, _)| name == "scope");
        let access = scopes.filter_map(|(_, scope)| {
            let (name, actions) = scope.strip_prefix("repository:")?.rsplit_once(':')?;
            Some(json!({"type": "repository", "name": name, "actions": actions.split(',').collect::<Vec<_>>()}))
        });
        Response::new(
            200,
            json!({"token": sign(&authority, access.collect()), "expires_in": 300}).to_string(),
        )
    })
}

fn sign(authority: &Identity, access: Vec<Value>) -> String {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let header = json!({"typ": "JWT", "alg": "ES256", "x5c": [STANDARD.encode(authority.certificate.der())]});
    let claims = json!({"iss": "test", "aud": "test", "sub": USER, "nbf": now - 60, "exp": now + 300, "access": access});
    let message = [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let key =
        EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &authority.key.serialize_der())
            .unwrap();
    format!(
        "{message}.{}",
        URL_SAFE_NO_PAD.encode(key.sign(&SystemRandom::new(), message.as_bytes()).unwrap())
    )
}
