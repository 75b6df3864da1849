package org.apache.pulsar.broker.service;

import org.apache.pulsar.broker.PulsarService;
import org.apache.pulsar.broker.ServiceConfiguration;
import org.apache.pulsar.client.admin.PulsarAdmin;
import org.apache.pulsar.client.admin.PulsarAdminException;
import org.apache.pulsar.client.api.PulsarClientException;
import org.mockito.Mockito;

/** Stands before Pulsar's class of this name, with which a test would start a Pulsar in this process, and test that. */
public final class SharedPulsarCluster {
    static final String CLUSTER_NAME = "test-cluster";
    static final String TENANT_NAME = "test-tenant";

    /** Has Pulsar's defaults. One setting reaches the broker, as dynamic configuration, and the others have no effect. */
    @SuppressWarnings("serial")
    static final ServiceConfiguration CONFIGURATION = new ServiceConfiguration() {
        @Override
        public void setMaxUnackedMessagesPerSubscription(int limit) {
            super.setMaxUnackedMessagesPerSubscription(limit);
            try (PulsarAdmin admin = PulsarAdmin.builder().serviceHttpUrl(System.getenv("CHECK_STANDALONE_HTTP")).build()) {
                admin.brokers().updateDynamicConfiguration("maxUnackedMessagesPerSubscription", String.valueOf(limit));
            } catch (PulsarAdminException | PulsarClientException e) {
                throw new IllegalStateException(e);
            }
        }
    };

    private SharedPulsarCluster() {}

    public static SharedPulsarCluster get() {
        return new SharedPulsarCluster();
    }

    /** Returns one that has nothing but its configuration. */
    public PulsarService getPulsarService() {
        return Mockito.mock(PulsarService.class, call -> {
            if (call.getMethod().getReturnType() == ServiceConfiguration.class) {
                return CONFIGURATION;
            }
            throw outOfReach(call.getMethod().getReturnType().getSimpleName());
        });
    }

    /** It is an Error, so that a test which expects an exception does not take it for one. */
    static Error outOfReach(String type) {
        return new LinkageError("the test wants the broker's " + type + " object");
    }
}
