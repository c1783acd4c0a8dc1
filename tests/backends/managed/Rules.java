import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.util.*;
import javax.security.auth.callback.Callback;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallback;
import org.apache.kafka.common.security.oauthbearer.internals.secured.BasicOAuthBearerToken;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** A broker plug-in with the rules of a managed Kafka: who may sign in, and which topics may be made. */
public class Rules implements AuthenticateCallbackHandler, CreateTopicPolicy {
    /** An MSK token is a signed URL. This checks whose it is and for where, but not the signature. */
    public void handle(Callback[] callbacks) {
        for (Callback each : callbacks) {
            if (!(each instanceof OAuthBearerValidatorCallback callback)) continue;
            byte[] decoded = Base64.getUrlDecoder().decode(callback.tokenValue());
            String query = URI.create(new String(decoded, StandardCharsets.UTF_8)).getQuery();
            if (query.matches(".*Credential=MADEUP/\\d+/eu-west-1/kafka-cluster/.*Signature=\\w{64}.*")) {
                long now = System.currentTimeMillis();
                callback.token(new BasicOAuthBearerToken(callback.tokenValue(), Set.of(), now + 900_000, "rita", now));
            } else {
                callback.error("invalid_token", null, null);
            }
        }
    }

    public void validate(RequestMetadata topic) {
        if (topic.numPartitions() != null && topic.numPartitions() > 8) {
            throw new PolicyViolationException("Topics may have at most 8 partitions.");
        }
    }

    public void configure(Map<String, ?> settings, String mechanism, List<AppConfigurationEntry> entries) {}

    public void configure(Map<String, ?> settings) {}

    public void close() {}
}
